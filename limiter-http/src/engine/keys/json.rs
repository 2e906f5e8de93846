//! Finds every value at a path in JSON, without building the document. A name may repeat, and an
//! array on the way, such as a batch of calls, stands for each of its elements.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::KeyFault;
use super::field::{Name, Values};

pub(super) fn read(body: &[u8], path: &[Name], values: &mut Values) -> Result<(), KeyFault> {
    let mut parser = serde_json::Deserializer::from_slice(body);
    let walked = Walk { path, values }.deserialize(&mut parser);
    (walked.and_then(|()| parser.end())).map_err(|_| KeyFault::Malformed)
}

struct Walk<'w> {
    /// What is left of it.
    path: &'w [Name],
    values: &'w mut Values,
}

impl Walk<'_> {
    /// A number counts as its digits, so `7`, `7.0` and `"7"` are one key.
    fn scalar<E>(self, value: impl fmt::Display) -> Result<(), E> {
        if self.path.is_empty() {
            self.values.add(value.to_string());
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        let index = (self.path.first()).and_then(|name| name.text.parse::<usize>().ok());
        for position in 0.. {
            let (path, values) = (
                &self.path[usize::from(index.is_some())..],
                &mut *self.values,
            );
            let element = match index.is_none_or(|index| index == position) {
                true => array.next_element_seed(Walk { path, values })?,
                false => array.next_element::<IgnoredAny>()?.map(drop),
            };
            if element.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        // To some databases an object is a query, which finds an account by endless spellings.
        let Some((wanted, path)) = self.path.split_first() else {
            return Err(Error::custom("an object is no key"));
        };
        while let Some(name) = object.next_key::<String>()? {
            let values = &mut *self.values;
            match wanted.is_json_name(&name) {
                true => object.next_value_seed(Walk { path, values })?,
                false => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
