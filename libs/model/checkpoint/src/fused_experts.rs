//! Splits the tensors that hold all of a layer's experts at once, so that the rest of the crate sees one matrix for
//! each expert however they are stored.

use std::collections::BTreeMap;

use crate::location::{FLOATS, Location};

pub(crate) const MAX_EXPERTS: usize = 1024;

/// How a fused tensor's name ends, and the matrices that each expert has in it, in order. The last two are Granite's.
const FUSED: [(&str, &[&str]); 4] = [
    (".experts.gate_up_proj", &["gate_proj", "up_proj"]),
    (".experts.down_proj", &["down_proj"]),
    (".input_linear.weight", &["gate_proj", "up_proj"]),
    (".output_linear.weight", &["down_proj"]),
];

/// A tensor that other engines expect in place of its experts' matrices.
pub struct FusedTensor {
    pub name: String,
    pub experts: usize,
    /// The weights' names, in the order in which they lie in it.
    pub parts: Vec<String>,
}

impl FusedTensor {
    /// Only Granite's experts must be fused. Every other family's are read apart too.
    pub fn all<'a>(class: &str, modules: impl Iterator<Item = &'a str>) -> Vec<Self> {
        let mut experts = BTreeMap::<&str, usize>::new();
        for module in modules.filter(|module| class.starts_with("GraniteMoe") && module.ends_with(".down_proj")) {
            module.split_once(".experts.").into_iter().for_each(|(layer, _)| *experts.entry(layer).or_default() += 1);
        }
        let of_layer = |(layer, experts): (&'a str, usize)| {
            FUSED[2..].iter().map(move |(ending, parts)| {
                let of_expert = |index| parts.iter().map(move |part| format!("{layer}.experts.{index}.{part}.weight"));
                Self { name: format!("{layer}{ending}"), experts, parts: (0..experts).flat_map(of_expert).collect() }
            })
        };
        experts.into_iter().flat_map(of_layer).collect()
    }
}

/// Returns the tensor's matrices with their names, or `None` if it is not a fused one.
pub(crate) fn split(name: &str, fused: &Location) -> Option<Vec<(String, Location)>> {
    let (layer, parts) = FUSED.iter().find_map(|(ending, parts)| Some((name.strip_suffix(ending)?, *parts)))?;
    let [experts @ 1..=MAX_EXPERTS, rows, columns] = fused.shape[..] else { return None };
    if !FLOATS.contains(&fused.dtype) || !rows.is_multiple_of(parts.len()) {
        return None;
    }
    let (count, shape) = (experts * parts.len(), vec![rows / parts.len(), columns]);
    let matrix = |index: usize| {
        let name = format!("{layer}.experts.{}.{}.weight", index / parts.len(), parts[index % parts.len()]);
        let bytes = fused.bytes / count;
        (name, Location { shape: shape.clone(), offset: fused.offset + (index * bytes) as u64, bytes, ..fused.clone() })
    };
    Some((0..count).map(matrix).collect())
}
