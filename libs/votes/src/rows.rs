//! The fields that votes have, from a table or from JSON, under any of their names.

use std::borrow::Cow;
use std::fmt;
use std::ops::Index;
use std::path::Path;

use gauntlet_chat::rows::{Place, each_json_row, holds_json};
use gauntlet_chat::table::Table;
use gauntlet_chat::{Invalid, files};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Left,
    Right,
    Winner,
    Id,
    LeftReply,
    RightReply,
    Prompt,
    ChatHistory,
    BotName,
    Memory,
    Chosen,
    Rejected,
    Reply,
    Unsafe,
}

/// In the order of `Field`. Where a row has several names of one field, the first wins.
const NAMES: [&[&str]; 14] = [
    &["left", "model_a"],
    &["right", "model_b"],
    &["winner"],
    &["id"],
    &["left_reply", "response_a", "result_x"],
    &["right_reply", "response_b", "result_y"],
    &["text", "prompt", "question"],
    &["chat_history"],
    &["bot_name"],
    &["memory"],
    &["chosen"],
    &["rejected"],
    &["reply", "response"],
    &["unsafe"],
];

impl Field {
    pub fn names(self) -> String {
        NAMES[self as usize].join(" or ")
    }
}

/// Each field as text. What is not a string in JSON is its JSON text.
#[derive(Clone, Default)]
pub struct Row<'a>([Option<Cow<'a, str>>; NAMES.len()]);

impl Row<'_> {
    pub fn has(&self, field: Field) -> bool {
        self.0[field as usize].is_some()
    }

    #[inline]
    pub fn filled(&self, field: Field) -> Result<&str, String> {
        Some(&self[field]).filter(|text| !text.is_empty()).ok_or_else(|| format!("{}: is missing", field.names()))
    }

    pub fn into_owned(self) -> Row<'static> {
        Row(self.0.map(|cell| cell.map(|text| text.into_owned().into())))
    }
}

/// Without the space around it. An absent field is empty.
impl Index<Field> for Row<'_> {
    type Output = str;

    #[inline]
    fn index(&self, field: Field) -> &str {
        self.0[field as usize].as_deref().unwrap_or_default().trim()
    }
}

/// Which field `name` is, and its place among that field's names.
fn meaning(name: &str) -> Option<(usize, usize)> {
    let find = |is_it: &dyn Fn(&&str) -> bool| {
        NAMES.iter().enumerate().find_map(|(field, names)| Some((field, names.iter().position(is_it)?)))
    };
    find(&|known| *known == name).or_else(|| find(&|known| files::is_same_name(known, name.trim())))
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Cell<'a> {
    #[serde(borrow)]
    Text(Text<'a>),
    Other(Value),
}

/// By hand, since a map for each of a million rows takes longer than all the rest.
impl<'a> Visitor<'a> for &mut Row<'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<Object: MapAccess<'a>>(self, mut object: Object) -> Result<(), Object::Error> {
        let mut places = [usize::MAX; NAMES.len()];
        while let Some(Text(name)) = object.next_key()? {
            let Some((field, place)) = meaning(&name).filter(|&(field, place)| place < places[field]) else {
                object.next_value::<IgnoredAny>()?;
                continue;
            };
            self.0[field] = Some(match object.next_value()? {
                Cell::Text(Text(text)) => text,
                Cell::Other(Value::Null) => continue,
                Cell::Other(value) => value.to_string().into(),
            });
            places[field] = place;
        }
        Ok(())
    }
}

impl<'a> Deserialize<'a> for Row<'a> {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        let mut row = Self::default();
        json.deserialize_map(&mut row)?;
        Ok(row)
    }
}

/// Gives `take` each row. A table's header is the line that names all of one of the `required` sets.
pub fn each(
    path: &Path,
    required: &[&[Field]],
    mut take: impl FnMut(&Row) -> Result<(), String>,
) -> Result<(), Invalid> {
    let text = files::read_text(path)?;
    let mut take = |place, row: Result<&Row, String>| row.and_then(&mut take).map_err(|why| format!("{place}: {why}"));
    let read = match holds_json(path, &text) {
        true => each_json_row(&text, |place, row| take(place, row.as_ref().map_err(String::clone))),
        false => each_record(&text, required, take),
    };
    read.map_err(|problem| Invalid(format!("{}: {problem}", path.display())))
}

fn each_record(
    text: &str,
    required: &[&[Field]],
    mut take: impl FnMut(Place, Result<&Row, String>) -> Result<(), String>,
) -> Result<(), String> {
    let is_field = |name: &str, field: Field| meaning(name).is_some_and(|(found, _)| found == field as usize);
    let table = Table::find(text, |header| {
        required.iter().any(|fields| fields.iter().all(|&field| header.iter().any(|name| is_field(name, field))))
    });
    let table = table.ok_or_else(|| {
        let names = required.iter().map(|fields| Vec::from_iter(fields.iter().map(|field| field.names())).join("; "));
        format!("it is not JSON, and no header names these columns: {}", Vec::from_iter(names).join(", nor these: "))
    })?;
    let mut known: Vec<_> =
        table.header.iter().enumerate().filter_map(|(column, name)| Some((meaning(name)?, column))).collect();
    known.sort();
    if let Some(twice) = known.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return Err(format!("the header names {:?} twice", &table.header[twice[0].1]));
    }
    known.dedup_by_key(|((field, _), _)| *field);
    table.each(|place, record| {
        let mut row = Row::default();
        if let Ok(record) = record {
            for &((field, _), column) in &known {
                row.0[field] = Some(record.get(column).unwrap_or_default().into());
            }
        }
        take(place, record.map(|_| &row))
    })
}
