//! Reads a decision model's head: `decision_config.json`, and the tensors that it describes.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::{DECISION_CONFIG, DECISION_WEIGHTS, DecisionSettings};
use crate::location::FLOATS;
use crate::{Architecture, Error, Header, Tensor, read_json, unused};

const PROMPT_VERSION: &str = "decision2-segmented-options-global-query-v1";
/// Each value of `architecture`, and how the class of its backbone begins.
const BACKBONES: [(&str, &str); 2] = [
    ("qwen3-text-endpoints-global-query-shared-bilinear-mlp", "Qwen3For"),
    ("qwen3.5-text-endpoints-global-query-shared-bilinear-mlp", "Qwen3_5For"),
];

#[derive(Debug)]
pub struct DecisionHead {
    pub settings: DecisionSettings,
    /// The size of one of the backbone's hidden states.
    pub width: usize,
    /// The weights for the state at an option's last token.
    pub option: HeadSide,
    /// The weights for the state at the prompt's last token.
    pub query: HeadSide,
    pub mlp_bias: Vec<f32>,
    pub mlp_output: Vec<f32>,
}

/// A layer norm, and two row-major projections of its result.
#[derive(Debug)]
pub struct HeadSide {
    pub norm_weight: Vec<f32>,
    pub norm_bias: Vec<f32>,
    /// The projection for the dot product of an option and the query.
    pub product: Vec<f32>,
    /// This side's half of the MLP's first layer.
    pub mlp: Vec<f32>,
}

impl DecisionHead {
    pub(super) fn read(folder: &Path, backbone: &Architecture, settings: DecisionSettings) -> Result<Self, Error> {
        if let Some(missing) = super::DECISION_FILES.into_iter().find(|file| !folder.join(file).is_file()) {
            return Err(Error::MissingFile(missing.into()));
        }
        let size = checked_size(&read_json(folder, DECISION_CONFIG)?, backbone)?;
        let (header, width) = (Header::read(folder, DECISION_WEIGHTS)?, backbone.network.embedding().columns);
        let mut stored = BTreeMap::from_iter(header.locations().map(|location| (location.name.clone(), location)));
        let mut take = |name: &str, shape: &[usize]| {
            let missing = || Error::tensor(name, format!("is missing from {DECISION_WEIGHTS}"));
            let location = stored.remove(name).ok_or_else(missing)?;
            location.expect(name, shape, &FLOATS)?;
            let tensor = Tensor::map(folder, &location)?;
            if tensor.is_finite() { Ok(tensor.to_vec()) } else { Err(Error::tensor(name, "holds NaN or infinity")) }
        };
        let mut side = |name: &str, product: &str| {
            Ok::<_, Error>(HeadSide {
                norm_weight: take(&format!("{name}_norm.weight"), &[width])?,
                norm_bias: take(&format!("{name}_norm.bias"), &[width])?,
                product: take(product, &[size, width])?,
                mlp: take(&format!("{name}_mlp.weight"), &[size, width])?,
            })
        };
        let (option, query) = (side("candidate", "key.weight")?, side("query", "query.weight")?);
        let (mlp_bias, mlp_output) = (take("candidate_mlp.bias", &[size])?, take("scalar.weight", &[1, size])?);
        if !stored.is_empty() {
            let names = unused::list(&Vec::from_iter(stored.keys().map(String::as_str)));
            return Err(Error::Unsupported(format!("{DECISION_WEIGHTS}: the shared head has no place for {names}")));
        }
        Ok(Self { settings, width, option, query, mlp_bias, mlp_output })
    }
}

/// Refuses any other prompt, backbone or head than those that we compute. Returns the size of the head's projections.
fn checked_size(config: &Value, backbone: &Architecture) -> Result<usize, Error> {
    let refuse = |field: &str, supported: &str| {
        Err(Error::Unsupported(format!("{DECISION_CONFIG}: {field} is {}, and {supported}", config[field])))
    };
    if config["prompt_version"] != PROMPT_VERSION {
        return refuse("prompt_version", &format!("only {PROMPT_VERSION} is supported"));
    }
    match BACKBONES.into_iter().find(|(name, _)| config["architecture"] == *name) {
        None => return refuse("architecture", "only the bilinear and MLP head on Qwen3 or Qwen3.5 is supported"),
        Some((_, class)) if !backbone.name.starts_with(class) || backbone.classes.is_some() => {
            return refuse("architecture", &format!("its backbone is a {}", backbone.name));
        }
        Some(_) => {}
    }
    if !config["head_variant"].is_null() && config["head_variant"] != "shared" {
        return refuse("head_variant", "only shared is supported");
    }
    if !config["dec_residual"].is_null() {
        return refuse("dec_residual", "a residual head is not supported");
    }
    if config["readout"] == "label_token" {
        return refuse("readout", "only the head's is supported");
    }
    match config["head_dim"].as_u64() {
        Some(size @ 1..) => Ok(size as usize),
        _ => refuse("head_dim", "must be a positive whole number"),
    }
}
