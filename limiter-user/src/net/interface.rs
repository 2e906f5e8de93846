//! The network devices of this namespace.

use anyhow::{Context, Result};
use limiter_policy::XdpMode;
use netlink_packet_route::RouteNetlinkMessage::{GetLink, NewLink};
use netlink_packet_route::link::{LinkAttribute, LinkLayerType, LinkMessage, LinkXdp, Prop};

use super::netlink::dump_route;

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub name: String,
    pub alternative_names: Vec<String>,
    pub index: u32,
    /// Whether its frames start with an Ethernet header.
    pub is_ethernet: bool,
    /// The bond or bridge that it is part of.
    pub controller: Option<u32>,
    /// How an XDP program is attached, and that program's id.
    pub xdp: Option<(XdpMode, u32)>,
}

pub fn devices() -> Result<Vec<Device>> {
    let links = dump_route(GetLink(LinkMessage::default())).context("listing the interfaces")?;
    let device = |answer| match answer {
        NewLink(link) => Some(Device::new(link)),
        _ => None,
    };
    Ok(links.into_iter().filter_map(device).collect())
}

impl Device {
    fn new(link: LinkMessage) -> Self {
        let mut device = Self {
            index: link.header.index,
            is_ethernet: matches!(
                link.header.link_layer_type,
                LinkLayerType::Ether | LinkLayerType::Loopback
            ),
            ..Self::default()
        };
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => device.name = name,
                LinkAttribute::Controller(index) => device.controller = Some(index),
                LinkAttribute::PropList(properties) => {
                    let names = properties
                        .into_iter()
                        .filter_map(|property| match property {
                            Prop::AltIfName(name) => Some(name),
                            _ => None,
                        });
                    device.alternative_names.extend(names);
                }
                LinkAttribute::Xdp(details) => {
                    device.xdp = details.iter().find_map(|detail| match *detail {
                        LinkXdp::DrvProgId(id) => Some((XdpMode::Native, id)),
                        LinkXdp::SkbProgId(id) => Some((XdpMode::Generic, id)),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        device
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.alternative_names.iter().any(|other| other == name)
    }
}
