//! The few `bpf(2)` commands that aya does not offer.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use aya::maps::MapData;
use aya_obj::generated::bpf_cmd::{self, BPF_LINK_DETACH, BPF_MAP_CREATE, BPF_OBJ_GET};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS;

pub fn detach_link(pin: &Path) -> io::Result<()> {
    let path = CString::new(pin.as_os_str().as_encoded_bytes())?;
    let link = open(BPF_OBJ_GET, &(path.as_ptr() as u64))?;
    bpf(BPF_LINK_DETACH, &link.as_raw_fd()).map(drop)
}

/// An array whose slots take maps of the same kind as `template`.
pub fn create_array_of_maps(slots: u32, template: &MapData) -> io::Result<OwnedFd> {
    let (kind, key_size, value_size, flags) = (BPF_MAP_TYPE_ARRAY_OF_MAPS as u32, 4, 4, 0);
    let template = template.fd().as_fd().as_raw_fd() as u32;
    let attributes = [kind, key_size, value_size, slots, flags, template];
    open(BPF_MAP_CREATE, &attributes)
}

fn open<T>(command: bpf_cmd, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the commands given here return a new descriptor, which nothing else owns.
    bpf(command, attributes).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// `attributes` are the command's first: the kernel takes the rest as zero.
fn bpf<T>(command: bpf_cmd, attributes: &T) -> io::Result<i32> {
    let (start, length) = (std::ptr::from_ref(attributes), size_of::<T>());
    // SAFETY: these commands only read the bytes given, and for a path the C string they point to.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, start, length) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
