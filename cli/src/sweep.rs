//! `--sweep`: one submission for each combination of some settings' values.

use anyhow::{Context, bail, ensure};
use gauntlet_intake::spec::MAX_NAME_BYTES;
use gauntlet_proto::json;
use gauntlet_proto::v1::{ChatSettings, GenerationParams, SubmissionSpec};
use serde_json::json;

/// The generation parameters that are numbers.
const NUMBERS: [&str; 12] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "best_of",
    "max_input_tokens",
    "max_output_tokens",
    "truncation_step",
    "thinking_token_budget",
];

/// A model's name is never cut shorter than this to make room for the values.
const LEAST_OF_NAME: usize = 16;

/// One setting, and the values to try.
#[derive(Clone, Debug)]
pub struct Sweep {
    name: String,
    values: Vec<String>,
}

impl std::str::FromStr for Sweep {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, values) = text.split_once('=').context("expected NAME=A,B, such as temperature=0.3,0.7")?;
        let values = Vec::from_iter(values.split(',').map(str::trim).filter(|it| !it.is_empty()).map(String::from));
        let sweep = Self { name: name.trim().trim_start_matches('-').to_lowercase().replace('-', "_"), values };
        ensure!(!sweep.values.is_empty(), "{} has no values", sweep.name);
        let mut seen = Vec::new();
        for value in &sweep.values {
            let spec = sweep.apply(SubmissionSpec::default(), value)?;
            ensure!(!seen.contains(&spec), "{} has the value {value} twice", sweep.name);
            seen.push(spec);
        }
        Ok(sweep)
    }
}

impl Sweep {
    fn apply(&self, spec: SubmissionSpec, value: &str) -> anyhow::Result<SubmissionSpec> {
        let name = self.name.as_str();
        let number = || value.parse::<f64>().ok().filter(|it| it.is_finite());
        Ok(match name {
            "profile" | "quantization" => SubmissionSpec { quantization: value.to_lowercase(), ..spec },
            "engine" => SubmissionSpec { engine: value.to_lowercase(), ..spec },
            "gpus" => SubmissionSpec {
                gpus: Some(value.parse().with_context(|| format!("gpus: {value} is not a whole number"))?),
                ..spec
            },
            "seed" => SubmissionSpec {
                seed: Some(value.parse().with_context(|| format!("seed: {value} is not a whole number"))?),
                ..spec
            },
            _ if !NUMBERS.contains(&name) => {
                bail!("{name} cannot be swept: choose from {}, profile, engine, gpus and seed", NUMBERS.join(", "))
            }
            _ => {
                let number = number().with_context(|| format!("{name}: {value} is not a number"))?;
                let number = if number.fract() == 0.0 { json!(number as i64) } else { json!(number) };
                let swept: GenerationParams = json::from_value(&json!({name: number})).map_err(anyhow::Error::msg)?;
                let params = |generation_params| ChatSettings { generation_params, formatter: None };
                let merged = gauntlet_requests::overlay(&params(spec.generation_params.clone()), params(Some(swept)));
                SubmissionSpec { generation_params: merged.generation_params, ..spec }
            }
        })
    }
}

/// How many submissions [`expand`] makes of each model.
pub fn combinations(sweeps: &[Sweep]) -> usize {
    sweeps.iter().fold(1, |count, sweep| count.saturating_mul(sweep.values.len()))
}

/// Returns each spec under every combination of the sweeps' values, named by the values that differ. They are all
/// checked first, so that a bad value submits nothing.
pub fn expand(specs: &[SubmissionSpec], sweeps: &[Sweep]) -> anyhow::Result<Vec<SubmissionSpec>> {
    if sweeps.is_empty() {
        return Ok(specs.to_vec());
    }
    let mut rows = Vec::from_iter(specs.iter().map(|spec| (spec.clone(), Vec::new())));
    for (index, sweep) in sweeps.iter().enumerate() {
        ensure!(sweeps[..index].iter().all(|it| it.name != sweep.name), "{} is swept twice", sweep.name);
        let mut longer = Vec::new();
        for (spec, labels) in &rows {
            for value in &sweep.values {
                let label = (sweep.values.len() > 1).then_some((sweep.name.as_str(), value.as_str()));
                longer.push((sweep.apply(spec.clone(), value)?, labels.iter().copied().chain(label).collect()));
            }
        }
        rows = longer;
    }
    // All rows are named in one way, so that they can be read side by side.
    let all = |label: Label, may_cut: bool| {
        let longest = rows.iter().map(|(_, values)| suffix(values, label).len()).max().unwrap_or_default();
        let room = if may_cut { MAX_NAME_BYTES.saturating_sub(longest).max(LEAST_OF_NAME) } else { MAX_NAME_BYTES };
        rows.iter().map(|(spec, values)| named(spec.clone(), values, label, room)).collect::<Result<_, _>>()
    };
    all(|name, value| format!("-{name}-{value}"), false).or_else(|_| {
        let initials: Label =
            |name, value| format!("-{}{value}", String::from_iter(name.split('_').flat_map(|it| it.chars().next())));
        all(initials, specs.iter().all(|spec| spec.name.is_empty()))
    })
}

/// Writes a setting's name and value as part of a submission's name.
type Label = fn(&str, &str) -> String;

fn suffix(values: &[(&str, &str)], label: Label) -> String {
    // A minus sign would read as one of the name's hyphens.
    let spelled = |value: &str| value.strip_prefix('-').map_or(value.into(), |size| format!("neg{size}"));
    values.iter().map(|(setting, value)| label(setting, &spelled(value)).replace('+', "")).collect()
}

/// Keeps at most `room` bytes of the model's name: its end, since that is where checkpoints differ.
fn named(spec: SubmissionSpec, values: &[(&str, &str)], label: Label, room: usize) -> anyhow::Result<SubmissionSpec> {
    let SubmissionSpec { name, mut display_name, .. } = gauntlet_intake::spec::complete(spec.clone())?;
    let kept = &name[name.ceil_char_boundary(name.len().saturating_sub(room))..];
    let name = kept.trim_start_matches(['-', '_', '.']).to_owned() + &suffix(values, label);
    ensure!(name.len() <= MAX_NAME_BYTES, "the name {name} is over {MAX_NAME_BYTES} bytes: give a shorter --name");
    values.iter().for_each(|(setting, value)| display_name += &format!(" {setting}={value}"));
    Ok(SubmissionSpec { name, display_name, ..spec })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(model: &str, sweeps: &[&str]) -> anyhow::Result<Vec<SubmissionSpec>> {
        let sweeps = sweeps.iter().map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?;
        expand(&[SubmissionSpec { model: model.into(), ..SubmissionSpec::default() }], &sweeps)
    }

    #[test]
    fn each_combination_is_named_by_what_differs() {
        let found = rows("org/Chat", &["temperature=0.3, 1,", "--Best-Of=1,4.0", "top_k=5"]).unwrap();
        let params = found.iter().flat_map(|row| &row.generation_params);
        let values = Vec::from_iter(params.map(|it| (it.temperature(), it.best_of(), it.top_k())));
        assert_eq!(values, [(0.3, 1, 5), (0.3, 4, 5), (1.0, 1, 5), (1.0, 4, 5)]);
        assert_eq!(found[0].name, "chat-temperature-0.3-best_of-1");
        assert_eq!(found[0].display_name, "Chat temperature=0.3 best_of=1");
    }

    #[test]
    fn a_long_name_loses_neither_its_model_nor_a_value() {
        let sweeps = ["repetition_penalty=1,1.1", "presence_penalty=-0.5,0.5", "frequency_penalty=0,0.5"];
        let found = rows("org/ck-1", &sweeps).unwrap();
        assert_eq!([&found[0].name, &found[7].name], ["ck-1-rp1-ppneg0.5-fp0", "ck-1-rp1.1-pp0.5-fp0.5"]);
        let found = rows("org/customer-support-llama-3-sft-2026-12-lr2e-5-run-a", &sweeps).unwrap();
        assert_eq!(found[0].name, "er-support-llama-3-sft-2026-12-lr2e-5-run-a-rp1-ppneg0.5-fp0");

        let chosen = SubmissionSpec { model: "org/chat".into(), name: "x".repeat(55), ..SubmissionSpec::default() };
        let error = expand(&[chosen], &sweeps.map(|text| text.parse().unwrap())).unwrap_err();
        assert!(error.to_string().contains("--name"), "{error}");
    }

    #[test]
    fn a_bad_sweep_names_its_setting() {
        for (sweeps, setting) in [
            (&["heat=1,2"][..], "heat"),
            (&["top_k="], "top_k"),
            (&["top_k=1,1.0"], "top_k"),
            (&["best_of=1,1.5"], "best_of"),
            (&["best_of=1,1000"], "best_of"),
            (&["temperature=nan,1"], "temperature"),
            (&["profile=int8,int3"], "quantization"),
            (&["seed=1,2", "seed=3,4"], "seed"),
        ] {
            let error = format!("{:#}", rows("org/chat", sweeps).unwrap_err());
            assert!(error.contains(setting), "{error}");
        }
    }
}
