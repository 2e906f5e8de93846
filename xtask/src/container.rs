//! The files of the container image: see packaging/Containerfile.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};

use crate::dist::{make_public, stripped};
use crate::process::empty;
use crate::target::Target;
use crate::{elf, root};

/// Not the machine's own bundle, which may hold authorities that only it should trust.
const AUTHORITIES: &str = "/usr/share/ca-certificates/mozilla";

/// Makes `folder` a context from which to build the image for `target`.
pub fn lay_out(target: Target, limiter: &Path, folder: &Path) -> Result<()> {
    empty(folder)?;
    let tree = folder.join("root");
    let docs = "usr/share/doc/limiter";
    for inside in ["etc/limiter", "etc/ssl/certs", "lib", "run", docs] {
        fs::create_dir_all(tree.join(inside))?;
    }
    stripped(target, limiter, &tree.join("usr/bin/limiter"))?;
    for (name, library) in elf::libraries(target, limiter)? {
        fs::copy(library, tree.join("lib").join(name))?;
    }
    symlink("lib", tree.join("lib64"))?;

    let files = fs::read_dir(AUTHORITIES).context(AUTHORITIES)?;
    let certificates = files.map(|file| fs::read_to_string(file?.path()));
    let mut certificates = certificates.collect::<Result<Vec<_>, _>>()?;
    certificates.sort();
    let bundle = tree.join("etc/ssl/certs/ca-certificates.crt");
    fs::write(bundle, certificates.concat())?;

    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        fs::copy(root().join(licence), tree.join(docs).join(licence))?;
    }
    let recipe = root().join("packaging/Containerfile");
    fs::copy(recipe, folder.join("Containerfile"))?;
    make_public(&tree)
}
