//! The one spelling of a JSON value that a decision model was trained on. It is that of Python's `json.dumps` with
//! sorted keys, no spaces and no escapes beyond those that JSON needs.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde_json::value::RawValue;
use serde_json::{Error, Value};

const MAX_DEPTH: usize = 64;

/// Takes JSON text rather than a [`Value`], whose numbers may have lost their last digits.
pub fn canonical_json(json: &str) -> Result<String, Error> {
    let mut out = String::with_capacity(json.len());
    write(serde_json::from_str(json)?, 0, &mut out)?;
    Ok(out)
}

fn write(value: &RawValue, depth: usize, out: &mut String) -> Result<(), Error> {
    let json = value.get();
    let (items, brackets): (Vec<(Option<String>, &RawValue)>, _) = match json.as_bytes().first() {
        Some(b'{' | b'[') if depth == MAX_DEPTH => {
            return Err(Error::custom(format!("it nests over {MAX_DEPTH} deep")));
        }
        Some(b'{') => {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
            (fields.into_iter().map(|(key, value)| (Some(key), value)).collect(), ['{', '}'])
        }
        Some(b'[') => {
            (serde_json::from_str::<Vec<_>>(json)?.into_iter().map(|item| (None, item)).collect(), ['[', ']'])
        }
        _ => return scalar(json).map(|scalar| *out += &scalar),
    };
    out.push(brackets[0]);
    for (index, (key, item)) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(','));
        out.extend(key.map(|key| format!("{}:", Value::from(key))));
        write(item, depth + 1, out)?;
    }
    out.push(brackets[1]);
    Ok(())
}

fn scalar(json: &str) -> Result<String, Error> {
    Ok(match json {
        _ if json.starts_with('"') => serde_json::from_str::<Value>(json)?.to_string(),
        "-0" => "0".into(),
        "true" | "false" | "null" => json.into(),
        _ if !json.contains(['.', 'e', 'E']) => json.into(),
        _ => match json.parse::<f64>() {
            Ok(number) if number.is_finite() => float(number),
            _ => return Err(Error::custom(format!("the number {json:.40} is out of range"))),
        },
    })
}

/// Rust changes to an exponent at the same sizes as Python, which gives it a sign and at least two digits.
fn float(number: f64) -> String {
    let shortest = format!("{number:?}");
    let Some((digits, exponent)) = shortest.split_once('e') else { return shortest };
    let (sign, exponent) = exponent.strip_prefix('-').map_or(('+', exponent), |exponent| ('-', exponent));
    format!("{digits}e{sign}{exponent:0>2}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_spelled_as_python_spells_it() {
        for (given, expected) in [
            (
                r#" {"b": [1, {"z": null, "Z": true}], "\u00e9": "\/\u0001\n", "a": {}}"#,
                r#"{"a":{},"b":[1,{"Z":true,"z":null}],"é":"/\u0001\n"}"#,
            ),
            ("[1.0, 1.50, -0, -0.0, 1E3, 0.0001, 0.00001]", "[1.0,1.5,0,-0.0,1000.0,0.0001,1e-05]"),
            ("[1e15, 1e16, 2.5e-300, 0.30000000000000004]", "[1000000000000000.0,1e+16,2.5e-300,0.30000000000000004]"),
            ("123456789012345678901234567890", "123456789012345678901234567890"),
        ] {
            assert_eq!(canonical_json(given).unwrap(), expected);
        }
        for wrong in ["1e999".into(), r#""\ud800""#.into(), "[".repeat(9999) + &"]".repeat(9999)] {
            assert!(canonical_json(&wrong).is_err());
        }
    }
}
