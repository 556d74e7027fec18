//! Splits the LoRA tensors of fused experts, which `peft` trains through `target_parameters`, into an update for each
//! expert's matrices.
//!
//! One pair of tensors serves all E experts. Expert e has rows e·r to e·r + r of `lora_A`, and every E-th column of
//! `lora_B` from column e on. Its update is B × A, or before `peft` 0.19.1 the transpose of that.

use std::collections::BTreeMap;

use super::config::{AdapterConfig, LoraScaling};
use super::saved::{AdapterPart, BASE_LAYER, module_in_training};
use super::update::checked;
use crate::lora::{Factor, LoraUpdate, LowRank};
use crate::tensors::spellings;
use crate::{ADAPTER_CONFIG, Dense, Error, FeedForward, Location, MixtureOfExperts, Mlp, Network};

type Updates = BTreeMap<String, BTreeMap<AdapterPart, Location>>;

/// The first release of `peft` whose updates are not transposed.
const UPRIGHT_SINCE: [u32; 3] = [0, 19, 1];

/// The modules that may hold fused experts, each with its parameters in order. Granite had the last two in
/// `transformers` 4.
const FUSED: [(&str, &[(&str, Projection)]); 3] = [
    ("experts", &[("gate_up_proj", Projection::GateAndUp), ("down_proj", Projection::Down)]),
    ("input_linear", &[("weight", Projection::GateAndUp)]),
    ("output_linear", &[("weight", Projection::Down)]),
];

#[derive(Clone, Copy)]
enum Projection {
    GateAndUp,
    Down,
}

impl Projection {
    fn matrices(self, expert: &Mlp) -> Vec<&Dense> {
        match self {
            Self::GateAndUp => expert.gate.iter().chain([&expert.up]).collect(),
            Self::Down => vec![&expert.down],
        }
    }
}

/// The LoRA tensors of one fused parameter.
struct FusedUpdate<'a> {
    experts: &'a [Mlp],
    projection: Projection,
    /// The parameter's name in the model that was trained.
    name: String,
    a: Location,
    b: Location,
}

/// Removes the fused experts' tensors from `updates`, and returns the update of each matrix by its module.
pub(super) fn take_fused(
    network: &Network,
    updates: &mut Updates,
    config: &AdapterConfig,
    scaling: &LoraScaling,
) -> Result<BTreeMap<String, LoraUpdate>, Error> {
    let Network::Decoder(decoder) = network else { return Ok(BTreeMap::new()) };
    let mut fused = Vec::new();
    for layer in &decoder.layers {
        if let FeedForward::Experts(mixture) = &layer.feed_forward {
            fused.extend(take_of_layer(mixture, updates, config)?);
        }
    }
    let Some(first) = fused.first() else { return Ok(BTreeMap::new()) };
    config.check_order_of_experts()?;
    let by_version = || is_transposed_in(config.peft_version.as_deref()?);
    let is_transposed = fused.iter().find_map(FusedUpdate::is_transposed).or_else(by_version).ok_or_else(|| {
        Error::Unsupported(format!(
            "{ADAPTER_CONFIG}: peft_version must name the release that trained it, because {} is square and peft \
             0.19.1 turned its update around",
            first.name
        ))
    })?;
    let mut split = BTreeMap::new();
    for update in &fused {
        for (module, low_rank) in update.split(scaling, is_transposed)? {
            if split.insert(module, LoraUpdate { low_rank: Some(low_rank), token_rows: None }).is_some() {
                return Err(Error::tensor(&update.a.name, "updates experts that another tensor updates too"));
            }
        }
    }
    Ok(split)
}

fn take_of_layer<'a>(
    MixtureOfExperts { experts, .. }: &'a MixtureOfExperts,
    updates: &mut Updates,
    config: &AdapterConfig,
) -> Result<Vec<FusedUpdate<'a>>, Error> {
    let Some((block, _)) = experts[0].down.module.rsplit_once(".experts.") else { return Ok(Vec::new()) };
    let mut found = Vec::new();
    for (module, parameters) in FUSED {
        let is_updated = |key: &String| Some((key.clone(), module_in_training(updates.get(key)?.values().next()?)));
        let Some((mut key, trained)) = spellings(&format!("{block}.{module}")).find_map(|key| is_updated(&key)) else {
            continue;
        };
        // `peft` wraps the module once for each targeted parameter, so the last one's wrapper is outermost.
        let named = parameters.iter().rev().map(|(name, projection)| (format!("{trained}.{name}"), *projection));
        for (name, projection) in named.filter(|(name, _)| config.targets_parameter(name)) {
            let mut take = |part, tensor: &str| {
                let missing = || Error::tensor(&format!("{key}.{tensor}"), "is missing from the adapter");
                updates.get_mut(&key).and_then(|parts| parts.remove(&part)).ok_or_else(missing)
            };
            let (a, b) = (take(AdapterPart::A, "lora_A")?, take(AdapterPart::B, "lora_B")?);
            found.push(FusedUpdate { experts, projection, name, a, b });
            key = format!("{key}.{BASE_LAYER}");
        }
    }
    Ok(found)
}

impl FusedUpdate<'_> {
    /// The rows and columns that one expert has in the parameter.
    fn size(&self) -> (usize, usize) {
        let matrices = self.projection.matrices(&self.experts[0]);
        (matrices.iter().map(|dense| dense.rows).sum(), matrices[0].columns)
    }

    /// The shapes cannot tell if the parameter is square.
    fn is_transposed(&self) -> Option<bool> {
        let (rows, columns) = self.size();
        (rows != columns).then(|| self.a.shape.last() == Some(&rows))
    }

    fn split(&self, scaling: &LoraScaling, is_transposed: bool) -> Result<Vec<(String, LowRank)>, Error> {
        let ((rows, columns), (rank, scale), count) = (self.size(), scaling.of(&self.name), self.experts.len());
        let (outputs, inputs) = if is_transposed { (columns, rows) } else { (rows, columns) };
        let ranks = count.saturating_mul(rank);
        let (a, b) = (checked(self.a.clone(), &[ranks, inputs])?, checked(self.b.clone(), &[outputs, ranks])?);
        let mut updates = Vec::new();
        for (index, expert) in self.experts.iter().enumerate() {
            let a = Factor::whole(a.clone()).skip_rows(index * rank);
            let b = Factor { tensor: b.clone(), start: index, strides: [ranks, count] };
            let (mut left, right) = if is_transposed { (a.transposed(), b.transposed()) } else { (b, a) };
            for dense in self.projection.matrices(expert) {
                let update = LowRank { left: left.clone(), right: right.clone(), rank, scale, lengths: None };
                updates.push((dense.module.clone(), update));
                left = left.skip_rows(dense.rows);
            }
        }
        Ok(updates)
    }
}

/// Returns `None` for a version that cannot be read, or a development build from around the change.
fn is_transposed_in(version: &str) -> Option<bool> {
    let mut parts = version.split('.');
    let release: [u32; 3] = [parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?];
    (release != UPRIGHT_SINCE || parts.next().is_none()).then_some(release < UPRIGHT_SINCE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_tells_which_way_an_update_lies() {
        let versions = ["0.18.1", "0.19.0", "0.19.1.dev0@abc", "0.19.1", "0.22.0.dev0", "1.0.0", "main"];
        let expected = [Some(true), Some(true), None, Some(false), Some(false), Some(false), None];
        assert_eq!(versions.map(is_transposed_in), expected);
    }
}
