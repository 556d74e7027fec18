//! Converts messages to and from the JSON that users write and scripts read.

use prost::Name;
use prost_reflect::{Cardinality, DynamicMessage, Kind, MessageDescriptor, ReflectMessage, Value as Field};
use prost_types::value::Kind as Plain;
use serde_json::{Map, Value, json};

use crate::{POOL, Struct, Timestamp, short_name};

const STRUCT: &str = "google.protobuf.Struct";
/// Every whole number up to this one has an exact double.
const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;

fn descriptor<M: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&M::full_name()).expect("every compiled message has a descriptor")
}

pub(crate) fn to_dynamic<M: Name>(message: &M) -> DynamicMessage {
    let dynamic = DynamicMessage::decode(descriptor::<M>(), message.encode_to_vec().as_slice());
    dynamic.expect("a message decodes with its own descriptor")
}

/// Unlike protobuf's own JSON, this keeps the contract's field names, writes 64-bit integers as numbers,
/// an absent field as `null`, and an enum value in short (`deployed`).
pub fn to_value<M: Name>(message: &M) -> Value {
    message_to_value(&to_dynamic(message))
}

/// Reads protobuf's JSON. An unknown field is an error, and an error names its field.
pub fn from_value<M: Name + Default>(value: &Value) -> Result<M, String> {
    parse(descriptor::<M>(), value)?.transcode_to().map_err(|error| error.to_string())
}

/// Reads what `to_value` wrote, and protobuf's JSON too.
pub fn from_own_value<M: Name + Default>(value: Value) -> Result<M, String> {
    message_from_value(descriptor::<M>(), value)?.transcode_to().map_err(|error| error.to_string())
}

/// As [`from_own_value`], for a kind of message that is known only at run time.
pub fn message_from_value(kind: MessageDescriptor, mut value: Value) -> Result<DynamicMessage, String> {
    spell_out_enums(&Kind::Message(kind.clone()), &mut value);
    parse(kind, &value)
}

fn parse(kind: MessageDescriptor, value: &Value) -> Result<DynamicMessage, String> {
    DynamicMessage::deserialize(kind.clone(), value)
        .map_err(|error| locate(&kind, value).unwrap_or_else(|| error.to_string()))
}

fn spell_out_enums(kind: &Kind, value: &mut Value) {
    match (kind, value) {
        (_, Value::Array(items)) => items.iter_mut().for_each(|item| spell_out_enums(kind, item)),
        (Kind::Enum(values), Value::String(name)) => {
            if let Some(value) = values.values().find(|value| short_name(values.name(), value.name()) == *name) {
                *name = value.name().to_owned();
            }
        }
        (Kind::Message(message), Value::Object(fields)) if message.full_name() != STRUCT => {
            fields.retain(|_, value| !value.is_null());
            for field in message.fields().filter(|field| !field.is_map()) {
                fields.get_mut(field.name()).into_iter().for_each(|value| spell_out_enums(&field.kind(), value));
            }
        }
        _ => {}
    }
}

/// Finds the field that does not parse by trying each alone, since the parser's errors name none.
fn locate(message: &MessageDescriptor, value: &Value) -> Option<String> {
    value.as_object()?.iter().find_map(|(name, value)| {
        let Some(field) = message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name)) else {
            let known: Vec<_> = message.fields().map(|field| field.name().to_owned()).collect();
            return Some(format!("{name}: unknown field, expected one of {}", known.join(", ")));
        };
        let error = DynamicMessage::deserialize(message.clone(), &json!({ name: value })).err()?;
        let deeper = field.kind().as_message().and_then(|inner| match value {
            _ if inner.full_name() == STRUCT => None,
            Value::Array(items) => items
                .iter()
                .enumerate()
                .find_map(|(index, item)| Some(format!("{name}[{index}].{}", locate(inner, item)?))),
            _ => Some(format!("{name}.{}", locate(inner, value)?)),
        });
        Some(deeper.unwrap_or_else(|| match integer_range(&field.kind()) {
            Some((least, most)) if field.cardinality() != Cardinality::Repeated => {
                format!("{name}: must be a whole number from {least} to {most}")
            }
            _ => format!("{name}: {error}"),
        }))
    })
}

fn integer_range(kind: &Kind) -> Option<(i64, u64)> {
    match kind {
        Kind::Uint32 => Some((0, u32::MAX.into())),
        Kind::Uint64 => Some((0, u64::MAX)),
        Kind::Int32 => Some((i32::MIN.into(), i32::MAX as u64)),
        Kind::Int64 => Some((i64::MIN, i64::MAX as u64)),
        _ => None,
    }
}

/// As [`to_value`], for a kind of message that is known only at run time.
pub fn message_to_value(message: &DynamicMessage) -> Value {
    let descriptor = message.descriptor();
    if descriptor.full_name() == Timestamp::full_name() {
        return message.transcode_to::<Timestamp>().map_or(Value::Null, |time| time.to_string().into());
    }
    if descriptor.full_name() == STRUCT {
        return message.transcode_to().map_or(Value::Null, |fields| struct_to_map(&fields).into());
    }
    let fields = descriptor.fields().map(|field| {
        let absent = field.supports_presence() && !message.has_field(&field);
        let value = if absent { Value::Null } else { field_to_value(&message.get_field(&field), &field.kind()) };
        (field.name().to_owned(), value)
    });
    Value::Object(fields.collect())
}

/// A `Struct` holds every number as a double, so a whole one is given back as an integer.
pub fn struct_to_map(object: &Struct) -> Map<String, Value> {
    fn plain(value: &prost_types::Value) -> Value {
        match &value.kind {
            None | Some(Plain::NullValue(_)) => Value::Null,
            Some(Plain::NumberValue(number)) if number.fract() == 0.0 && number.abs() <= MAX_EXACT_INTEGER => {
                json!(*number as i64)
            }
            Some(Plain::NumberValue(number)) => json!(number),
            Some(Plain::StringValue(text)) => json!(text),
            Some(Plain::BoolValue(flag)) => json!(flag),
            Some(Plain::StructValue(inner)) => struct_to_map(inner).into(),
            Some(Plain::ListValue(list)) => list.values.iter().map(plain).collect(),
        }
    }
    object.fields.iter().map(|(name, value)| (name.clone(), plain(value))).collect()
}

pub fn struct_from_map(object: &Map<String, Value>) -> Struct {
    fn plain(value: &Value) -> prost_types::Value {
        let kind = match value {
            Value::Null => Plain::NullValue(0),
            Value::Number(number) => Plain::NumberValue(number.as_f64().unwrap_or_default()),
            Value::String(text) => Plain::StringValue(text.clone()),
            Value::Bool(flag) => Plain::BoolValue(*flag),
            Value::Object(inner) => Plain::StructValue(struct_from_map(inner)),
            Value::Array(items) => {
                Plain::ListValue(prost_types::ListValue { values: items.iter().map(plain).collect() })
            }
        };
        prost_types::Value { kind: Some(kind) }
    }
    Struct { fields: object.iter().map(|(name, value)| (name.clone(), plain(value))).collect() }
}

fn field_to_value(field: &Field, kind: &Kind) -> Value {
    match field {
        Field::Bool(value) => json!(value),
        Field::I32(value) => json!(value),
        Field::I64(value) => json!(value),
        Field::U32(value) => json!(value),
        Field::U64(value) => json!(value),
        Field::F32(value) => json!(value),
        Field::F64(value) => json!(value),
        Field::String(value) => json!(value),
        Field::Bytes(value) => json!(value.as_ref()),
        Field::EnumNumber(number) => kind
            .as_enum()
            .and_then(|values| Some(short_name(values.name(), values.get_value(*number)?.name())))
            .map_or(json!(number), Value::String),
        Field::Message(message) => message_to_value(message),
        Field::List(items) => items.iter().map(|item| field_to_value(item, kind)).collect(),
        Field::Map(entries) => {
            let mut map: Map<_, _> = entries
                .iter()
                .map(|(key, value)| (key.as_str().unwrap_or_default().to_owned(), field_to_value(value, kind)))
                .collect();
            map.sort_keys();
            Value::Object(map)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{CampaignSpec, ChatRequest, Standing, SubmissionSpec, SubmissionStatus};

    #[test]
    fn writes_short_enums_plain_numbers_and_null_for_absent() {
        let standing =
            Standing { status: SubmissionStatus::TornDown.into(), parameters: Some(7), ..Default::default() };
        let value = to_value(&standing);
        assert_eq!(value["status"], "torn_down");
        assert_eq!(value["parameters"], 7);
        assert_eq!(value["num_battles"], 0);
        assert_eq!(value.get("rating"), Some(&Value::Null));
    }

    #[test]
    fn template_variables_are_plain_json_both_ways() {
        let variables = json!({"depth": 2, "fields": [null, 0.5, "low", {"on": true}], "none": null});
        let spec: SubmissionSpec =
            from_own_value(json!({"generation_params": {"chat_template_kwargs": variables}})).unwrap();
        assert_eq!(to_value(&spec)["generation_params"]["chat_template_kwargs"], variables);
        let made = struct_from_map(variables.as_object().unwrap());
        assert_eq!(spec.generation_params.unwrap().chat_template_kwargs, Some(made));
    }

    #[test]
    fn a_number_that_an_integer_cannot_hold_is_refused_with_the_range() {
        for number in [json!(-1), json!(1.5), json!(1u64 << 32)] {
            let error = from_value::<CampaignSpec>(&json!({"workload": {"concurrency": number}})).unwrap_err();
            assert!(error.starts_with("workload.concurrency: ") && error.ends_with(" 0 to 4294967295"), "{error}");
        }
    }

    #[test]
    fn errors_name_the_nested_field() {
        let error = from_value::<SubmissionSpec>(&json!({"generation_params": {"top_p": "high"}})).unwrap_err();
        assert!(error.starts_with("generation_params.top_p: "), "{error}");
        let error = from_value::<ChatRequest>(&json!({"chat_history": [{}, {"text": "hi"}]})).unwrap_err();
        assert!(error.starts_with("chat_history[1].text: ") && error.ends_with("sender, message"), "{error}");
    }
}
