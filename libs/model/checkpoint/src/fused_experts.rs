//! Splits the tensors that hold all of a layer's experts at once, so that the rest of the crate sees one matrix for
//! each expert however they are stored.

use crate::location::{FLOATS, Location};

pub(crate) const MAX_EXPERTS: usize = 1024;

/// How a fused tensor's name ends, and the matrices that each expert has in it, in order.
const FUSED: [(&str, &[&str]); 4] = [
    (".experts.gate_up_proj", &["gate_proj", "up_proj"]),
    (".experts.down_proj", &["down_proj"]),
    (".input_linear.weight", &["gate_proj", "up_proj"]),
    (".output_linear.weight", &["down_proj"]),
];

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
