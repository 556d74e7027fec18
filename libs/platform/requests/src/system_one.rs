//! The named questions of the System One API (`POST /v1/systemone`), to and from those of Decide.

use gauntlet_proto::v1::question::Kind;
use gauntlet_proto::v1::{Choice, Question, Scale, YesNo};
use gauntlet_text::canonical_json;
use serde_json::{Map, Value, json};

use crate::{Invalid, in_range};

pub const MAX_OPTIONS: usize = 255;
pub const MAX_LEVELS: usize = 10;

pub struct NamedQuestion {
    pub name: String,
    /// In this, a description that was an object or an array is its JSON text.
    pub question: Question,
    /// Each option's description as it was given, or null. For yes or no, that of yes comes first.
    pub descriptions: Vec<Value>,
}

/// The text that a model reads for a state, which is given as JSON.
pub fn state_text(json: &str) -> Result<String, Invalid> {
    let text = match json.as_bytes().first() {
        Some(b'"') => serde_json::from_str(json),
        Some(b'{' | b'[') => canonical_json(json),
        _ => return Err(Invalid("state: must be a text, an object or an array".into())),
    };
    text.map_err(|error| Invalid(format!("state: {error}")))
}

pub fn questions(json: &Value) -> Result<Vec<NamedQuestion>, Invalid> {
    let named =
        json.as_object().ok_or(Invalid("questions: must be an object, with a name for each question".into()))?;
    let read = |(name, json): (&String, &Value)| match json.as_object() {
        _ if name.trim().is_empty() => Err(Invalid("questions: a name is empty".into())),
        Some(fields) => question(name, fields).map_err(|error| Invalid(format!("questions.{name:.100}.{error}"))),
        None => Err(Invalid(format!("questions.{name:.100}: must be an object"))),
    };
    named.iter().map(read).collect()
}

fn question(name: &str, fields: &Map<String, Value>) -> Result<NamedQuestion, Invalid> {
    let given = |field: &str| fields.get(field).filter(|value| !value.is_null());
    let kind = given("type").and_then(Value::as_str).filter(|kind| ["choice", "noul", "score"].contains(kind));
    let kind = kind.ok_or(Invalid("type: must be choice, noul or score".into()))?;
    let as_list = if kind == "score" { "levels" } else { "choices" };
    if let Some(other) = fields.keys().find(|field| !["type", "instructions", "criteria", as_list].contains(&&***field))
    {
        return Err(Invalid(format!("{other:.100}: is not supported in a question of the type {kind}")));
    }
    let (field, criteria) = match (given("criteria"), given(as_list)) {
        (Some(_), Some(_)) => return Err(Invalid(format!("{as_list}: cannot be given together with criteria"))),
        (None, Some(list)) => (as_list, if kind == "score" { list.clone() } else { by_key(list)? }),
        (criteria, None) => ("criteria", criteria.cloned().unwrap_or_default()),
    };
    let texts = |values: &[Value]| values.iter().map(|value| text(field, value)).collect::<Result<Vec<_>, _>>();
    let (kind, descriptions) = match (kind, criteria) {
        ("choice", Value::Object(options)) => {
            in_range(&format!("{field}: number of options"), options.len(), 2..=MAX_OPTIONS)?;
            let (options, descriptions): (Vec<_>, Vec<_>) = options.into_iter().unzip();
            (Kind::Choice(Choice { options, descriptions: texts(&descriptions)? }), descriptions)
        }
        ("choice", _) => return Err(Invalid(format!("{field}: must be an object of options and their descriptions"))),
        ("score", Value::Array(levels)) if !levels.contains(&Value::Null) => {
            let count = in_range(&format!("{field}: number of levels"), levels.len(), 2..=MAX_LEVELS)?;
            (Kind::Score(Scale { min: 0, max: count as i32 - 1, descriptions: texts(&levels)? }), levels)
        }
        ("score", _) => return Err(Invalid(format!("{field}: must be a list of the levels' descriptions"))),
        (_, Value::Null) => (Kind::YesNo(YesNo::default()), vec![Value::Null; 2]),
        (_, Value::Object(sides)) if sides.keys().all(|key| key == "true" || key == "false") => {
            let [yes, no] = ["true", "false"].map(|key| sides.get(key).cloned().unwrap_or_default());
            (Kind::YesNo(YesNo { yes: text(field, &yes)?, no: text(field, &no)? }), vec![yes, no])
        }
        _ => return Err(Invalid(format!("{field}: may describe only true and false"))),
    };
    let text = text("instructions", given("instructions").unwrap_or(&Value::Null))?;
    Ok(NamedQuestion { name: name.into(), question: Question { text, kind: Some(kind) }, descriptions })
}

/// Turns `choices`, a list of keys with their descriptions, into the object that `criteria` would be.
fn by_key(choices: &Value) -> Result<Value, Invalid> {
    let malformed = || Invalid("choices: must be a list of objects, each with a key and perhaps a description".into());
    let mut options = Map::new();
    for choice in choices.as_array().ok_or_else(malformed)? {
        let is_plain =
            choice.as_object().is_some_and(|it| it.keys().all(|field| field == "key" || field == "description"));
        let key = choice["key"].as_str().filter(|_| is_plain).ok_or_else(malformed)?;
        if options.insert(key.into(), choice["description"].clone()).is_some() {
            return Err(Invalid(format!("choices: the key {key:.100} is there twice")));
        }
    }
    Ok(options.into())
}

/// The text that a model reads for instructions or a description. It is empty only for null.
fn text(field: &str, value: &Value) -> Result<String, Invalid> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) if !text.trim().is_empty() => Ok(text.clone()),
        Value::Object(_) | Value::Array(_) => {
            canonical_json(&value.to_string()).map_err(|error| Invalid(format!("{field}: {error}")))
        }
        _ => Err(Invalid(format!("{field}: takes a text that is not blank, an object or an array"))),
    }
}

/// Writes a question of Decide in System One's form. A level with no description is described by its number.
pub fn to_json(question: &Question) -> Value {
    let filled = |text: Option<&String>| text.filter(|text| !text.is_empty()).cloned();
    let mut json = match &question.kind {
        None => json!({}),
        Some(Kind::YesNo(YesNo { yes, no })) if yes.is_empty() && no.is_empty() => json!({"type": "noul"}),
        Some(Kind::YesNo(YesNo { yes, no })) => {
            json!({"type": "noul", "criteria": {"false": filled(Some(no)), "true": filled(Some(yes))}})
        }
        Some(Kind::Choice(Choice { options, descriptions })) => {
            let described = |(index, key): (usize, &String)| (key.clone(), json!(filled(descriptions.get(index))));
            json!({"type": "choice", "criteria": options.iter().enumerate().map(described).collect::<Map<_, _>>()})
        }
        Some(Kind::Score(Scale { min, max, descriptions })) => {
            let described = |(index, level): (usize, i32)| filled(descriptions.get(index)).unwrap_or(level.to_string());
            // A server refuses this many levels as surely as it would refuse billions.
            let levels = (*min..=*max).take(MAX_OPTIONS + 1);
            json!({"type": "score", "criteria": Vec::from_iter(levels.enumerate().map(described))})
        }
    };
    if let Some(instructions) = filled(Some(&question.text)) {
        json["instructions"] = instructions.into();
    }
    json
}
