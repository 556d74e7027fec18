//! The fields that votes have, from a table or from JSON, under any of their names.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Index;
use std::path::Path;

use foldhash::HashMap;
use gauntlet_chat::table::Table;
use gauntlet_chat::{Invalid, files};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Left,
    Right,
    Winner,
    Id,
    LeftReply,
    RightReply,
}

/// In the order of `Field`. Where a row has several names of one field, the first wins.
const NAMES: [&[&str]; 6] = [
    &["left", "model_a"],
    &["right", "model_b"],
    &["winner"],
    &["id"],
    &["left_reply", "response_a", "result_x"],
    &["right_reply", "response_b", "result_y"],
];

impl Field {
    pub fn names(self) -> String {
        NAMES[self as usize].join(" or ")
    }
}

/// Each field as text, without the space around it. JSON that is not a string stays as it was written.
#[derive(Clone, Default)]
pub struct Row<'a>([Option<Cow<'a, str>>; NAMES.len()]);

impl Row<'_> {
    pub fn has(&self, field: Field) -> bool {
        self.0[field as usize].is_some()
    }

    pub fn filled(&self, field: Field) -> Result<&str, String> {
        Some(&self[field]).filter(|text| !text.is_empty()).ok_or_else(|| format!("{}: is missing", field.names()))
    }

    pub fn into_owned(self) -> Row<'static> {
        Row(self.0.map(|cell| cell.map(|text| text.into_owned().into())))
    }
}

/// An absent field is empty.
impl Index<Field> for Row<'_> {
    type Output = str;

    fn index(&self, field: Field) -> &str {
        self.0[field as usize].as_deref().unwrap_or_default().trim()
    }
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Which field `name` is, and its place among that field's names.
fn meaning(name: &str) -> Option<(usize, usize)> {
    let place = |names: &[&str]| names.iter().position(|known| files::is_same_name(known, name.trim()));
    NAMES.iter().enumerate().find_map(|(field, names)| Some((field, place(names)?)))
}

/// Gives `take` each row. A table's header is the line that names all of `required`.
pub fn each(path: &Path, required: &[Field], mut take: impl FnMut(&Row) -> Result<(), String>) -> Result<(), Invalid> {
    let text = files::read_text(path)?;
    let take =
        |place, row: Result<Row, String>| row.and_then(|row| take(&row)).map_err(|why| format!("{place}: {why}"));
    let read =
        if files::holds_json(path, &text) { each_object(&text, take) } else { each_record(&text, required, take) };
    read.map_err(|problem| Invalid(format!("{}: {problem}", path.display())))
}

fn each_object(
    text: &str,
    mut take: impl FnMut(files::Place, Result<Row, String>) -> Result<(), String>,
) -> Result<(), String> {
    let mut meanings = HashMap::default();
    files::each_json_row(text, |place, object: Result<BTreeMap<Text, &RawValue>, String>| {
        let row = object.and_then(|object| {
            let (mut row, mut places) = (Row::default(), [usize::MAX; NAMES.len()]);
            for (Text(name), value) in object.into_iter().filter(|(_, value)| value.get() != "null") {
                let known = *meanings.entry(name).or_insert_with_key(|name| meaning(name));
                let Some((field, place)) = known.filter(|&(field, place)| place < places[field]) else { continue };
                places[field] = place;
                row.0[field] = Some(match value.get() {
                    json if json.starts_with('"') => {
                        serde_json::from_str::<Text>(json).map_err(|error| format!("not valid JSON: {error}"))?.0
                    }
                    json => json.into(),
                });
            }
            Ok(row)
        });
        take(place, row)
    })
}

fn each_record(
    text: &str,
    required: &[Field],
    mut take: impl FnMut(files::Place, Result<Row, String>) -> Result<(), String>,
) -> Result<(), String> {
    let is_field = |name: &str, field: Field| meaning(name).is_some_and(|(found, _)| found == field as usize);
    let table =
        Table::find(text, |header| required.iter().all(|&field| header.iter().any(|name| is_field(name, field))));
    let table = table.ok_or_else(|| {
        let names: Vec<_> = required.iter().map(|field| field.names()).collect();
        format!("it is not JSON, and no header names these columns: {}", names.join("; "))
    })?;
    let mut known: Vec<_> =
        table.header.iter().enumerate().filter_map(|(column, name)| Some((meaning(name)?, column))).collect();
    known.sort();
    if let Some(twice) = known.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return Err(format!("the header names {:?} twice", &table.header[twice[0].1]));
    }
    known.dedup_by_key(|((field, _), _)| *field);
    table.each(|place, record| {
        let row = record.map(|record| {
            let mut row = Row::default();
            known
                .iter()
                .for_each(|&((field, _), column)| row.0[field] = Some(record.get(column).unwrap_or_default().into()));
            row
        });
        take(place, row)
    })
}
