//! The README of an exported submission: what it is, how to serve it, and what was measured.

use gauntlet_proto::json;
use gauntlet_proto::v1::Submission;
use gauntlet_requests::engine::EngineKind;
use gauntlet_spine::process::printable;
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::json;

use super::markdown::{fenced, literal};
use super::{quantization, safety, submission, units};

/// The commands that serve an export, from within its folder.
pub struct Commands {
    pub gauntlet: String,
    pub vllm: String,
}

pub fn render(of: &Submission, commands: &Commands, differences: &[String]) -> anyhow::Result<String> {
    let (spec, info) = (of.spec.clone().unwrap_or_default(), of.model_info.clone().unwrap_or_default());
    let artifact = of.artifact.clone().unwrap_or_default();
    let params = json::to_value(&spec.generation_params.clone().unwrap_or_default());
    let page = json!({
        "id": of.id,
        "name": spec.display_name,
        "facts": [
            ["Source", format!("{} at {}", spec.model, info.revision)],
            ["Architecture", format!("{}, {} parameters", info.architecture, units::count(info.parameters))],
            ["Weights", format!("{}, with the quantization profile {}", units::bytes(artifact.size_bytes), artifact.quantization)],
            ["Reward model", spec.reward_model],
        ],
        "is_adapter": !artifact.base_key.is_empty(),
        "commands": {"gauntlet": commands.gauntlet, "vllm": commands.vllm},
        "differences": differences,
        "settings": format!("{params:#}"),
        "engine": EngineKind::of(&spec).to_string(),
        "hardware": of.hardware.as_ref().map(units::hardware),
        "quantization": artifact.report.as_ref().map(quantization::report),
        "latency": of.latency_profile.as_ref().map(submission::latency_profile),
        "safety": of.safety.as_ref().map(safety::summary),
        "warnings": of.warnings,
    });
    let mut templates = Environment::new();
    templates.add_filter("literal", literal);
    templates.add_filter("fenced", fenced);
    Ok(printable(&templates.render_named_str("card.md", include_str!("model_card.md"), Serde(page))?) + "\n")
}
