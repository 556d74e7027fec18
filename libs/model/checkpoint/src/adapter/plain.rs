//! Writes a shared adapter as the plainest LoRA that `peft` has. Another engine may pass over a tensor whose name has a
//! trainer's wrapper in it, or an option that it does not know, and say nothing.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io, iter};

use safetensors::tensor::TensorView;
use serde_json::json;

use super::{AdapterWeights, Factors};
use crate::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Dtype};

impl AdapterWeights {
    pub fn highest_rank(&self) -> usize {
        self.sites.iter().flatten().flat_map(|site| &site.factors).map(|factors| factors.rank).max().unwrap_or(0)
    }

    /// Every matrix gets the same rank, by padding with zeros, and its scale is folded into `lora_B`.
    pub fn save_plain(&self, folder: &Path, base: &str) -> io::Result<()> {
        let (highest, mut tensors, mut modules) = (self.highest_rank(), BTreeMap::new(), Vec::new());
        for site in self.sites.iter().flatten() {
            for Factors { module, rank, scales, a, b, .. } in &site.factors {
                let zeros = || iter::repeat(0.0);
                let padded_a = a.iter().copied().chain(zeros()).take(highest * site.columns);
                let scaled = |row: &[f32]| Vec::from_iter(row.iter().zip(scales).map(|(weight, scale)| weight * scale));
                let padded_b = b.chunks(*rank).flat_map(|row| scaled(row).into_iter().chain(zeros()).take(highest));
                let name = |factor| format!("base_model.model.{module}.lora_{factor}.weight");
                tensors.insert(name('A'), (vec![highest, site.columns], bytes_of(padded_a)));
                tensors.insert(name('B'), (vec![b.len() / rank, highest], bytes_of(padded_b)));
                modules.push(module);
            }
        }
        let views = tensors.iter().map(|(name, (shape, bytes))| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytes).expect("the shape is that of the bytes"))
        });
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": highest,
            "lora_alpha": highest,
            "target_modules": modules,
        });
        fs::create_dir_all(folder)?;
        fs::write(folder.join(ADAPTER_WEIGHTS), safetensors::serialize(views, None).map_err(io::Error::other)?)?;
        fs::write(folder.join(ADAPTER_CONFIG), format!("{config:#}\n"))
    }
}

fn bytes_of(values: impl Iterator<Item = f32>) -> Vec<u8> {
    values.flat_map(f32::to_le_bytes).collect()
}
