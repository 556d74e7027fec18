//! Validates an adapter's tensors for one matrix, and builds the update that they describe.

use std::collections::BTreeMap;

use super::config::{AdapterConfig, LoraScaling};
use super::saved::{AdapterPart, module_in_training};
use crate::location::FLOATS;
use crate::lora::{Factor, LoraUpdate, LowRank};
use crate::{ADAPTER_CONFIG, Dense, Error, Location};

impl LoraUpdate {
    /// `module` is the matrix's name in the adapter.
    pub(super) fn new(
        dense: &Dense,
        module: &str,
        mut parts: BTreeMap<AdapterPart, Location>,
        config: &AdapterConfig,
        scaling: &LoraScaling,
    ) -> Result<Self, Error> {
        let mut update = Self::default();
        if let Some(rows) = parts.remove(&AdapterPart::TokenRows) {
            let tokens = config.trained_tokens(module);
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= dense.rows) {
                let problem =
                    format!("trainable_token_indices: {module} has no row {token}: save the resized embedding too");
                return Err(Error::malformed(ADAPTER_CONFIG, problem));
            }
            update.token_rows = Some((tokens.to_vec(), checked(rows, &[tokens.len(), dense.columns])?));
        }
        let Some(trained) = parts.values().next().map(module_in_training) else { return Ok(update) };
        let parameter = Some(format!("{trained}.weight")).filter(|name| config.targets_parameter(name));
        if parameter.is_some() && dense.transposed {
            return Err(Error::Unsupported(format!(
                "{ADAPTER_CONFIG}: target_parameters is not supported on the Conv1D layer {module}"
            )));
        }

        let ((rank, scale), is_embedding) =
            (scaling.of(&parameter.unwrap_or(trained)), parts.contains_key(&AdapterPart::EmbeddingA));
        let mut take = |part, name: &str, shape: &[usize]| {
            let missing = || Error::tensor(&format!("{module}.{name}"), "is missing from the adapter");
            checked(Location { transposed: is_embedding, ..parts.remove(&part).ok_or_else(missing)? }, shape)
        };
        let (tall, wide) = ([dense.rows, rank], [rank, dense.columns]);
        let (left, right) = match is_embedding {
            true => (
                take(AdapterPart::EmbeddingA, "lora_embedding_A", &tall)?,
                take(AdapterPart::EmbeddingB, "lora_embedding_B", &wide)?,
            ),
            false => (take(AdapterPart::B, "lora_B", &tall)?, take(AdapterPart::A, "lora_A", &wide)?),
        };
        let is_dora = config.use_dora == Some(true);
        if is_dora && is_embedding {
            return Err(Error::Unsupported(format!(
                "{ADAPTER_CONFIG}: use_dora is not supported on the embedding {module}"
            )));
        }
        let lengths =
            is_dora.then(|| take(AdapterPart::Magnitude, "lora_magnitude_vector", &[dense.rows])).transpose()?;
        if let Some(extra) = parts.values().next() {
            return Err(Error::tensor(
                &extra.name,
                format!("is not part of the adapter that {ADAPTER_CONFIG} describes"),
            ));
        }
        let (left, right) = (Factor::whole(left), Factor::whole(right));
        Ok(Self { low_rank: Some(LowRank { left, right, rank, scale, lengths }), ..update })
    }
}

pub(super) fn checked(location: Location, shape: &[usize]) -> Result<Location, Error> {
    if location.bytes == 0 {
        let problem = "is empty, as when DeepSpeed's ZeRO-3 saves without gathering the weights";
        return Err(Error::tensor(&location.name, problem));
    }
    location.expect(&location.name, shape, &FLOATS).map(|()| location)
}
