//! Checkpoints with random weights, for the self-test and for benchmarks with no network.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use gauntlet_checkpoint::{Architecture, CONFIG_FILE, Checkpoint, Network, WEIGHTS_FILE};
use half::bf16;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Matrices {
    Random,
    /// The matrices are holes in a sparse file, so they take no disk space. The device must generate its own.
    LeftOut,
}

/// A checkpoint in a temporary folder, which is deleted when `folder` is dropped.
pub struct Synthetic {
    pub checkpoint: Checkpoint,
    pub folder: TempDir,
}

pub fn random(seed: u64, count: usize, size: f32) -> Vec<f32> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(-size..size)).collect()
}

impl Synthetic {
    pub(crate) fn new(config: &Value, matrices: Matrices) -> anyhow::Result<Self> {
        Self::edited(config, matrices, |_, _, _| {})
    }

    /// `edit` gets each tensor's name and its random values, before they are written.
    pub(crate) fn edited(
        config: &Value,
        matrices: Matrices,
        edit: fn(&Network, &str, &mut [f32]),
    ) -> anyhow::Result<Self> {
        let (architecture, folder) = (Architecture::parse(config)?, TempDir::new()?);
        let network = &architecture.network;
        // Each tensor gets a name, a shape, and its values' centre and spread. The spread keeps a product's outputs as
        // large as its inputs.
        let vectors = network.vectors().into_iter().map(|(name, shape)| {
            let centre = if name.ends_with(".weight") { 1.0 } else { 0.0 };
            (name, shape, centre, 0.3)
        });
        let dense = network.matrices().map(|dense| {
            let shape = if dense.transposed { [dense.columns, dense.rows] } else { [dense.rows, dense.columns] };
            (dense.weight(), shape.to_vec(), 0.0, (3.0 / dense.columns as f32).sqrt())
        });

        let (mut header, mut contents, mut end) = (Map::new(), Vec::new(), 0);
        for (name, shape, centre, spread) in vectors.chain(dense) {
            let (start, count) = (end, shape.iter().product::<usize>());
            end += 2 * count as u64;
            if shape.len() != 2 || matrices == Matrices::Random {
                let mut values = Vec::from_iter(random(start, count, spread).into_iter().map(|value| centre + value));
                edit(network, &name, &mut values);
                let bytes = values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes());
                contents.push((start, Vec::from_iter(bytes)));
            }
            header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
        }
        let header = Value::from(header).to_string();
        let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let file = File::create(folder.path().join(WEIGHTS_FILE))?;
        file.set_len(header.len() as u64 + end)?;
        file.write_all_at(&header, 0)?;
        contents.iter().try_for_each(|(start, bytes)| file.write_all_at(bytes, header.len() as u64 + start))?;

        let words: Map<_, _> = (0..architecture.vocabulary()).map(|id| (format!("w{id}"), id.into())).collect();
        let tokenizer = json!({"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}});
        fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
        fs::write(folder.path().join(CONFIG_FILE), config.to_string())?;
        Ok(Self { checkpoint: Checkpoint::open(folder.path())?, folder })
    }
}
