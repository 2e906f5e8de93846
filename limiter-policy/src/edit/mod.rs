//! Changes a policy's text and keeps its comments and layout. The result is not validated here:
//! pass it to [`Policy::parse`](crate::Policy::parse) before saving it.

mod flags;

use std::borrow::Cow;
use std::ops::Range;

use toml_edit::{
    Array, ArrayOfTables, Document, DocumentMut, InlineTable, Item, Table, TableLike, Value,
};

use crate::parse::text_of;
pub use crate::rule_keys::{RULE_KEYS, RuleKey};
use crate::text::{TextError, quoted, suggest};
use crate::{Mode, Tier, XdpMode};

/// The keys and tables that the text sets. `None` if it is not TOML.
pub fn top_level_keys(text: &str) -> Option<Vec<String>> {
    let document = Document::parse(text).ok()?;
    Some(document.iter().map(|(key, _)| key.to_owned()).collect())
}

/// Adds the interfaces that are not there yet. With a mode, sets it for all of `names`.
pub fn add_interfaces(
    text: &str,
    names: &[impl AsRef<str>],
    mode: Option<XdpMode>,
) -> Result<String, TextError> {
    edited(text, |root| {
        for name in names.iter().map(AsRef::as_ref) {
            let listed = root.entry("interfaces").or_insert(Array::new().into());
            let listed = as_array(
                listed
                    .as_value_mut()
                    .ok_or_else(|| not_editable("interfaces"))?,
            );
            if !listed.iter().any(|known| known.as_str() == Some(name)) {
                listed.push(name);
            }
            if let Some(mode) = mode {
                let modes = root.entry("xdp_mode").or_insert(InlineTable::new().into());
                let modes = modes
                    .as_table_like_mut()
                    .ok_or_else(|| not_editable("xdp_mode"))?;
                set(modes, name, mode.name().into());
            }
        }
        Ok(())
    })
}

/// Sets the mode of the whole policy.
pub fn set_mode(text: &str, mode: Mode) -> Result<String, TextError> {
    edited(text, |root| {
        set(root, "mode", mode.name().into());
        Ok(())
    })
}

/// Adds `[auto]` if it is not there yet. With a mode, sets that.
pub fn add_auto(text: &str, mode: Option<Mode>) -> Result<String, TextError> {
    edited(text, |root| {
        let auto = root.entry("auto").or_insert(Table::new().into());
        let auto = auto
            .as_table_like_mut()
            .ok_or_else(|| not_editable("auto"))?;
        if let Some(mode) = mode {
            set(auto, "mode", mode.name().into());
        }
        Ok(())
    })
}

/// Sets keys of the rule `name`, adding the rule if it is new. Each setting is a key of
/// [`RULE_KEYS`] and its value as typed after the flag; an empty value removes the key.
/// Without `tier`, a new rule is a packet rule unless it has a key that only HTTP rules have.
pub fn set_rule(
    text: &str,
    name: &str,
    tier: Option<Tier>,
    settings: &[(impl AsRef<str>, impl AsRef<str>)],
) -> Result<String, TextError> {
    let mut flags: Vec<(RuleKey, Vec<&str>)> = Vec::new();
    for (key, value) in settings {
        let key = RuleKey::named(key.as_ref())?;
        match flags.iter_mut().find(|(known, _)| known.name == key.name) {
            Some((_, values)) => values.push(value.as_ref()),
            None => flags.push((key, vec![value.as_ref()])),
        }
    }
    let implied = flags.iter().find_map(|(key, values)| match key.name {
        "per" if values.iter().any(|per| per.contains(':')) => Some(Tier::Http),
        _ => key.tier,
    });
    edited(text, |root| {
        let found = find_rule(root, name);
        let tier = tier
            .or(found.map(|(tier, _)| tier))
            .or(implied)
            .unwrap_or(Tier::Packet);
        if let Some((other, _)) = found.filter(|(other, _)| *other != tier) {
            return Err(TextError::new(
                format!("the rule {} is in the {} tier", quoted(name), other.name()),
                "choose another name, or remove that rule first",
            ));
        }
        let rules = root
            .entry(tier.name())
            .or_insert(ArrayOfTables::new().into());
        let rules = rules
            .as_array_of_tables_mut()
            .ok_or_else(|| not_editable(tier.name()))?;
        let index = found.map_or(rules.len(), |(_, index)| index);
        if found.is_none() {
            rules.push(Table::from_iter([("name", name)]));
        }
        let rule = rules.get_mut(index).expect("it was found, or just added");
        let blocks = |(key, values): &(RuleKey, Vec<&str>)| {
            key.name == "rate" && values.last().is_some_and(|it| it.starts_with("0/"))
        };
        if flags.iter().any(blocks) {
            rule.remove("burst");
        }
        for (key, values) in &flags {
            if !key.applies_to(tier) {
                return Err(TextError::new(
                    format!("{} rules have no `{}`", tier.name(), key.name),
                    "set it in a rule of the other tier",
                ));
            }
            match key.value(values)? {
                Some(value) => set(rule, key.name, value),
                None => drop(rule.remove(key.name)),
            }
        }
        Ok(())
    })
}

/// Removes a rule of either tier, with the comments inside it and directly above it.
pub fn remove_rule(text: &str, name: &str) -> Result<String, TextError> {
    let mut text = edited(text, |_| Ok(()))?;
    let document = Document::parse(text.as_str()).map_err(|error| not_toml(&error))?;
    let is_it = |rule: &&Table| rule_name(rule).as_deref() == Some(name);
    let all = || {
        Tier::ALL
            .into_iter()
            .flat_map(|tier| rules(&document, tier))
    };
    let Some(rule) = all().find(is_it) else {
        let names = Vec::from_iter(all().filter_map(rule_name));
        let help = match all().next() {
            Some(_) => suggest(name, names.iter().map(AsRef::as_ref)),
            None => "the policy has no rules".to_owned(),
        };
        return Err(TextError::new(
            format!("there is no rule named {}", quoted(name)),
            help,
        ));
    };
    // Cutting the text keeps the comments that toml_edit would count as part of the rule.
    let mut blocks = Vec::new();
    collect_blocks(rule, &text, &mut blocks);
    blocks.sort_by_key(|block| block.start);
    for block in blocks.into_iter().rev() {
        text.replace_range(block, "");
    }
    Ok(text)
}

/// The whole lines of a table, and of each table under it that has its own header.
fn collect_blocks(table: &Table, text: &str, blocks: &mut Vec<Range<usize>>) {
    if let Some(header) = table
        .span()
        .filter(|_| !table.is_dotted() && !table.is_implicit())
    {
        let values = table
            .get_values()
            .into_iter()
            .filter_map(|(_, value)| value.span());
        let last = values.map(|span| span.end).fold(header.end, usize::max);
        let end = text[last..]
            .find('\n')
            .map_or(text.len(), |at| last + at + 1);
        let header_line = text[..header.start].rfind('\n').map_or(0, |at| at + 1);
        let mut above = text[..header_line].split_inclusive('\n').rev().peekable();
        let mut start = header_line;
        while let Some(comment) = above.next_if(|line| line.trim_start().starts_with('#')) {
            start -= comment.len();
        }
        start = match above.next() {
            Some(line) if line.trim().is_empty() => start - line.len(),
            // These comments open the file, or follow the settings above.
            _ => header_line,
        };
        blocks.push(start..end);
    }
    for inner in table.iter().filter_map(|(_, item)| item.as_table()) {
        collect_blocks(inner, text, blocks);
    }
}

fn edited(
    text: &str,
    change: impl FnOnce(&mut Table) -> Result<(), TextError>,
) -> Result<String, TextError> {
    let mut document: DocumentMut = text.parse().map_err(|error| not_toml(&error))?;
    // In a file of only comments they would trail whatever is added.
    let mut result = String::new();
    if document.is_empty() {
        result.extend(text.lines().flat_map(|line| [line, "\n"]));
        document.set_trailing("");
    }
    for tier in Tier::ALL {
        // Rules written as `packet = [{ … }]` or `[packet]` become `[[packet]]`.
        if document
            .get(tier.name())
            .is_some_and(|item| !item.is_array_of_tables())
            && let Some(item) = document.remove(tier.name())
        {
            let rules = match item {
                Item::Value(Value::Array(array)) if array.is_empty() => continue,
                Item::Table(rule) => Ok(ArrayOfTables::from_iter([rule])),
                item => item.into_array_of_tables(),
            };
            document.insert(
                tier.name(),
                rules.map_err(|_| not_editable(tier.name()))?.into(),
            );
        }
    }
    change(&mut document)?;
    result += &document.to_string();
    if text.contains("\r\n") {
        result = result.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    Ok(result)
}

/// Replaces a value and keeps the comments around it.
fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => drop(table.insert(key, value.into())),
    }
}

/// A lone value becomes an array of one.
fn as_array(value: &mut Value) -> &mut Array {
    if !value.is_array() {
        let mut array = Array::new();
        array.push_formatted(value.clone().decorated("", ""));
        *array.decor_mut() = value.decor().clone();
        *value = array.into();
    }
    value.as_array_mut().expect("it was just made an array")
}

fn rules(root: &Table, tier: Tier) -> impl Iterator<Item = &Table> {
    let rules = root.get(tier.name()).and_then(Item::as_array_of_tables);
    rules.into_iter().flatten()
}

fn rule_name(rule: &Table) -> Option<Cow<'_, str>> {
    text_of(rule.get("name")?.as_value()?)
}

fn find_rule(root: &Table, name: &str) -> Option<(Tier, usize)> {
    Tier::ALL.into_iter().find_map(|tier| {
        let index = rules(root, tier).position(|rule| rule_name(rule).as_deref() == Some(name))?;
        Some((tier, index))
    })
}

fn not_toml(error: &toml_edit::TomlError) -> TextError {
    TextError::new(
        format!(
            "the policy cannot be edited: {}",
            error.to_string().trim_end()
        ),
        "fix that line first",
    )
}

fn not_editable(key: &str) -> TextError {
    TextError::new(
        format!("the policy's `{key}` has a shape that cannot be edited"),
        "run `limiter check`, and fix what it names",
    )
}
