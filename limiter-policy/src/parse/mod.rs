//! Reads a policy file. A section is a function from its [`Field`] or [`Section`] to the model.

mod error;
mod field;
pub(crate) mod rule;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

pub use error::PolicyError;
pub(crate) use error::Problem;
pub(crate) use field::{Field, Parsed, Section, text_of};
use rule::{PrefixBudget, Scope};

use crate::text::{self, quoted};
use crate::{Auto, Interface, ListSource, Metrics, Policy, Sections, Tier, XdpMode, file, http};

/// Parsing takes up to two hundred times as much memory.
const MAX_POLICY_BYTES: u64 = 5_000_000;
/// One for every VLAN.
const MAX_INTERFACES: usize = 4096;
const MAX_ROOMS: usize = 1000;
/// The kernel's `IFNAMSIZ`, less its terminator.
const MAX_INTERFACE_NAME_BYTES: usize = 15;

const TOP_KEYS: &[&str] = &[
    "interfaces",
    "xdp_mode",
    "mode",
    "allow",
    "deny",
    "trusted_proxies",
    "lists",
    "packet",
    "auto",
    "http",
    "jwt",
    "client_address",
    "proxy",
    "decide",
    "shed",
    "room",
    "store",
    "metrics",
];

impl Policy {
    /// Reads and parses the policy file, but not the list files that it names.
    pub fn load(path: &Path) -> Result<Self, PolicyError> {
        Self::parse(&Self::read_text(path)?, path)
    }

    /// The policy file's text.
    pub fn read_text(path: &Path) -> Result<String, PolicyError> {
        // It may be a pipe, as in `check --config <(…)`.
        let text = File::open(path).and_then(|it| file::read_text(it, MAX_POLICY_BYTES));
        text.map_err(|source| PolicyError::Read {
            path: path.to_owned(),
            source,
        })
    }

    /// Validates `text` and reads no file. `path` only names it in an error.
    pub fn parse(text: &str, path: &Path) -> Result<Self, PolicyError> {
        parse_document(text, path, sections).map(|sections| Self(sections.into()))
    }

    /// This policy with the `[[packet]]` and `[[http]]` rules of `text` in place of its own.
    pub fn with_rules(&self, text: &str) -> Result<Self, PolicyError> {
        parse_document(text, Path::new("the rules"), |document| {
            let root = document.section(&Tier::ALL.map(Tier::name))?;
            let mut scope = Scope::new(&self.lists, self.mode, PrefixBudget::default());
            scope.rule_names = self.rooms.iter().map(|room| room.name.clone()).collect();
            let packet = crate::packet::rules(&root, &mut scope)?;
            let http = http::rules::rules(&root, &mut scope)?;
            Ok(self.derived(|it| (it.packet, it.http) = (packet, http)))
        })
    }
}

fn parse_document<T>(
    text: &str,
    path: &Path,
    read: impl FnOnce(&Field) -> Parsed<T>,
) -> Result<T, PolicyError> {
    toml_edit::Document::parse(text)
        .map_err(|error| Problem::of_syntax(&error))
        .and_then(|document| read(&Field::root(document.as_table())))
        .map_err(|problem| problem.locate(text, path))
}

fn sections(document: &Field) -> Parsed<Sections> {
    let root = document.section(TOP_KEYS)?;
    root.at_most("room", MAX_ROOMS, "give one room several `paths`")?;
    let written = PrefixBudget::default();
    let lists = root.optional("lists", |table| lists(table, &written))?;
    let lists = lists.unwrap_or_default();
    let mode = root.optional("mode", rule::mode)?.unwrap_or_default();
    let mut scope = Scope::new(&lists, mode, written);
    Ok(Sections {
        interfaces: interfaces(&root)?,
        mode: scope.mode,
        allow: scope.addresses(&root, "allow")?,
        deny: scope.addresses(&root, "deny")?,
        trusted_proxies: scope.addresses(&root, "trusted_proxies")?,
        packet: crate::packet::rules(&root, &mut scope)?,
        auto: root.optional("auto", |table| Auto::read(table, &scope))?,
        http: http::rules::rules(&root, &mut scope)?,
        jwt: root.optional("jwt", http::Jwt::read)?,
        client_address: http::servers::client_address(&root)?,
        proxy: root.optional("proxy", http::servers::proxy)?,
        decide: root.optional("decide", http::servers::decide)?,
        shed: root.optional("shed", |table| http::Shed::read(&root, table, &scope))?,
        rooms: root.each("room", |table| http::Room::read(table, &mut scope))?,
        store: root.optional("store", http::Store::read)?,
        metrics: root.optional("metrics", metrics)?,
        unused_lists: scope.unused_lists.take(),
        lists,
    })
}

fn interfaces(root: &Section) -> Parsed<Vec<Interface>> {
    root.at_most(
        "interfaces",
        MAX_INTERFACES,
        "name the interfaces under them",
    )?;
    let mut names = BTreeSet::new();
    let mut interfaces = root.each("interfaces", |field| {
        let name = field.text()?.into_owned();
        let forbidden = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '/' | ':');
        if matches!(name.as_str(), "" | "." | "..")
            || name.len() > MAX_INTERFACE_NAME_BYTES
            || name.contains(forbidden)
        {
            let cause = format!("{} cannot be an interface's name", quoted(&name));
            return Err(field.problem(cause, "take the name from `ip -brief link`"));
        }
        if !names.insert(name.clone()) {
            let cause = format!("the interface {} is named twice", quoted(&name));
            return Err(field.problem(cause, "remove one of the two"));
        }
        Ok(Interface {
            name,
            xdp_mode: None,
        })
    })?;
    for entry in root
        .optional("xdp_mode", Field::entries)?
        .unwrap_or_default()
    {
        let Some(interface) = interfaces.iter_mut().find(|known| known.name == entry.key) else {
            return Err(entry.key_problem(
                format!(
                    "{} has an `xdp_mode`, but is not in `interfaces`",
                    quoted(entry.key)
                ),
                "add it to `interfaces`, or remove it here",
            ));
        };
        let modes = [XdpMode::Native, XdpMode::Generic].map(|mode| (mode.name(), mode));
        interface.xdp_mode =
            Some(entry.parse(|word| text::parse_choice(word, "XDP mode", &modes))?);
    }
    Ok(interfaces)
}

fn lists(table: &Field, written: &PrefixBudget) -> Parsed<BTreeMap<String, ListSource>> {
    let named = |entry: &Field| {
        let name = rule::parse_name(entry.key)
            .map_err(|error| entry.key_problem(error.cause, error.help))?;
        Ok((name, ListSource::read(entry, written)?))
    };
    table.entries()?.iter().map(named).collect()
}

fn metrics(table: &Field) -> Parsed<Metrics> {
    let section = table.section(&["listen"])?;
    let listen = section.require("listen", "add listen = \"127.0.0.1:9429\"")?;
    Ok(Metrics {
        listen: listen.socket_address()?,
    })
}
