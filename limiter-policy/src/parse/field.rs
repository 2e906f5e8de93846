//! Walks the TOML document, keeping each value's place so that any error can point at it.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

use toml_edit::{Item, TableLike, Value};

use super::Problem;
use crate::text::{self, TextError, format_count, quoted};

pub(crate) type Parsed<T> = Result<T, Problem>;

/// The value of one key, or one element of its array.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub key: &'a str,
    key_span: Range<usize>,
    span: Range<usize>,
    node: Node<'a>,
}

#[derive(Clone, Copy)]
enum Node<'a> {
    Value(&'a Value),
    Table(&'a dyn TableLike),
    Tables(&'a toml_edit::ArrayOfTables),
}

/// A table whose keys are all known.
pub(crate) struct Section<'a> {
    whole: Field<'a>,
    fields: Vec<Field<'a>>,
}

impl<'a> Field<'a> {
    pub fn root(table: &'a toml_edit::Table) -> Self {
        Self {
            key: "",
            key_span: 0..0,
            span: 0..0,
            node: Node::Table(table),
        }
    }

    /// An error in this value.
    pub fn problem(&self, cause: impl Into<String>, help: impl Into<String>) -> Problem {
        Problem {
            span: self.span.clone(),
            hidden: 0..0,
            error: TextError::new(cause, help),
        }
    }

    /// An error in this value's key.
    pub fn key_problem(&self, cause: impl Into<String>, help: impl Into<String>) -> Problem {
        Problem {
            span: self.key_span.clone(),
            hidden: 0..0,
            error: TextError::new(cause, help),
        }
    }

    /// Keeps this value, which may hold a secret, out of the problem's report.
    pub fn hide_in(&self, problem: Problem) -> Problem {
        Problem {
            hidden: self.span.clone(),
            ..problem
        }
    }

    /// The value, unless it is a `[table]` or `[[tables]]`.
    pub fn value(&self) -> Option<&'a Value> {
        match self.node {
            Node::Value(value) => Some(value),
            Node::Table(_) | Node::Tables(_) => None,
        }
    }

    /// A string, or a number as its digits, so that `burst = 20` and `burst = "20"` read alike.
    pub fn text(&self) -> Parsed<Cow<'a, str>> {
        self.value().and_then(text_of).ok_or_else(|| {
            self.problem(
                format!("{} takes text or a number here", quoted(self.key)),
                "write one value, with text in quotes",
            )
        })
    }

    /// Reads the value with one of the parsers in [`crate::text`].
    pub fn parse<T>(&self, parser: impl FnOnce(&str) -> Result<T, TextError>) -> Parsed<T> {
        parser(&self.text()?).map_err(|error| self.problem(error.cause, error.help))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Parsed<T> {
        self.parse(|word| text::parse_choice(word, &format!("{} value", quoted(self.key)), choices))
    }

    pub fn integer<T>(&self, range: RangeInclusive<T>) -> Parsed<T>
    where
        T: std::str::FromStr + std::fmt::Display + PartialOrd,
    {
        let text = self.text()?;
        let number = text.trim().parse().ok().filter(|n| range.contains(n));
        number.ok_or_else(|| {
            self.problem(
                format!("{} cannot be {}", quoted(self.key), quoted(&text)),
                format!(
                    "write a whole number from {} to {}",
                    range.start(),
                    range.end()
                ),
            )
        })
    }

    pub fn path(&self) -> Parsed<PathBuf> {
        Ok(PathBuf::from(&*self.text()?))
    }

    pub fn socket_address(&self) -> Parsed<SocketAddr> {
        let text = self.text()?;
        text.trim().parse().map_err(|_| {
            self.problem(
                format!("{} is not an address with a port", quoted(&text)),
                "write it as \"127.0.0.1:9429\" or \"[::1]:9429\"",
            )
        })
    }

    /// The elements of an array or of `[[tables]]`. A lone value counts as an array of one.
    pub fn elements(&self) -> Vec<Self> {
        let element = |span: Option<Range<usize>>, node| Self {
            span: span.unwrap_or_else(|| self.span.clone()),
            node,
            ..self.clone()
        };
        match self.node {
            Node::Value(Value::Array(values)) => values
                .iter()
                .map(|value| element(value.span(), Node::Value(value)))
                .collect(),
            Node::Tables(tables) => tables
                .iter()
                .map(|table| element(table.span(), Node::Table(table)))
                .collect(),
            Node::Value(_) | Node::Table(_) => vec![self.clone()],
        }
    }

    /// Reads each element.
    pub fn each<T>(&self, read: impl FnMut(&Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.elements().iter().map(read).collect()
    }

    /// For a key that narrows a rule, where an empty array could mean nothing or everything.
    pub fn not_empty(&self) -> Parsed<&Self> {
        if self.elements().is_empty() {
            return Err(self.problem(
                format!("{} is empty, so this would match nothing", quoted(self.key)),
                "name at least one, or remove the key",
            ));
        }
        Ok(self)
    }

    /// The entries of a table whose keys the user chooses.
    pub fn entries(&self) -> Parsed<Vec<Self>> {
        let table: &dyn TableLike = match self.node {
            Node::Table(table) => table,
            Node::Value(Value::InlineTable(table)) => table,
            _ => {
                return Err(self.problem(
                    format!("{} takes a table", quoted(self.key)),
                    format!("write {} = {{ key = value }}", text::printable(self.key)),
                ));
            }
        };
        let entry = |(key, item): (&'a str, &'a Item)| {
            let node = match item {
                Item::Value(value) => Node::Value(value),
                Item::Table(table) => Node::Table(table),
                Item::ArrayOfTables(tables) => Node::Tables(tables),
                Item::None => return None,
            };
            let key_span = table.key(key)?.span().unwrap_or_else(|| self.span.clone());
            Some(Self {
                key,
                span: item.span().unwrap_or_else(|| key_span.clone()),
                key_span,
                node,
            })
        };
        Ok(table.iter().filter_map(entry).collect())
    }

    /// A table that may hold only the `known` keys.
    pub fn section(&self, known: &[&str]) -> Parsed<Section<'a>> {
        let fields = self.entries()?;
        if let Some(unknown) = fields.iter().find(|field| !known.contains(&field.key)) {
            let key = quoted(unknown.key);
            let cause = match self.key {
                "" => format!("unknown key {key}"),
                table => format!("unknown key {key} in {}", quoted(table)),
            };
            // In TOML a key belongs to the last header above it, which surprises many.
            let help = if super::TOP_KEYS.contains(&unknown.key) {
                format!("move {key} to the top of the file, above the first [header]")
            } else {
                text::suggest(unknown.key, known.iter().copied())
            };
            return Err(unknown.key_problem(cause, help));
        }
        Ok(Section {
            whole: self.clone(),
            fields,
        })
    }
}

impl<'a> Section<'a> {
    pub fn get(&self, key: &str) -> Option<&Field<'a>> {
        self.fields.iter().find(|field| field.key == key)
    }

    /// `help` says what to add if the key is missing.
    pub fn require(&self, key: &str, help: &str) -> Parsed<&Field<'a>> {
        self.get(key).ok_or_else(|| {
            let owner = match self.get("name").and_then(|name| name.text().ok()) {
                Some(name) => format!("the rule {}", quoted(&name)),
                None => quoted(self.whole.key),
            };
            self.problem(format!("{owner} has no `{key}`"), help)
        })
    }

    /// Reads `key` if it is there.
    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Field<'a>) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Reads each element of `key`. A missing key has none.
    pub fn each<T>(&self, key: &str, read: impl FnMut(&Field<'a>) -> Parsed<T>) -> Parsed<Vec<T>> {
        Ok(self
            .optional(key, |field| field.each(read))?
            .unwrap_or_default())
    }

    /// Refuses an empty array under any of these keys.
    pub fn not_empty(&self, keys: &[&str]) -> Parsed<()> {
        let mut fields = keys.iter().filter_map(|key| self.get(key));
        fields.try_for_each(|field| field.not_empty().map(drop))
    }

    /// Refuses more than `most` elements under `key`.
    pub fn at_most(&self, key: &str, most: usize, help: &str) -> Parsed<()> {
        let elements = self.get(key).map(Field::elements).unwrap_or_default();
        elements.get(most).map_or(Ok(()), |extra| {
            let [count, most] = [elements.len(), most].map(|it| format_count(it as u64));
            let cause = format!("`{key}` has {count} entries, and the most is {most}");
            Err(extra.problem(cause, help))
        })
    }

    /// Up to `most` ports and ranges of ports.
    pub fn ports(&self, key: &str, most: usize) -> Parsed<Vec<RangeInclusive<u16>>> {
        self.at_most(
            key,
            most,
            "join neighbours into a range, as in \"8000-8099\"",
        )?;
        self.each(key, |field| field.parse(text::parse_ports))
    }

    /// An error in the table as a whole.
    pub fn problem(&self, cause: impl Into<String>, help: impl Into<String>) -> Problem {
        self.whole.problem(cause, help)
    }
}

/// A number is taken for the text that it spells.
pub(crate) fn text_of(value: &Value) -> Option<Cow<'_, str>> {
    match value {
        Value::String(text) => Some(text.value().as_str().into()),
        Value::Integer(number) => Some(number.value().to_string().into()),
        Value::Float(number) => Some(number.value().to_string().into()),
        _ => None,
    }
}
