//! The backbone's pooled states for every reply. Computing them is nearly all of the work, so each is appended to a
//! file as it comes, and a training that was killed carries on from there.
//!
//! Each layer has a file. A record is the passage's hash followed by its states, as 16-bit floats. Training always uses
//! those rounded values, so a resumed run gives the same head as an uninterrupted one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use gauntlet_engine::models::head::{SURFACE_FEATURES, surface};
use gauntlet_engine::models::{Pooler, Pooling};
use gauntlet_text::{Passage, Transcriber};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::cases::{Case, ReplyIndex};
use crate::{Error, OnProgress};

const PASSAGES_AT_ONCE: usize = 32;

type PassageKey = [u8; 16];

pub struct States {
    /// The size of one hidden state.
    pub width: usize,
    /// For each case, the key and the surface features of each reply.
    replies: Vec<Vec<(PassageKey, [f32; SURFACE_FEATURES])>>,
    layers: Vec<LayerStates>,
}

struct LayerStates {
    known: HashMap<PassageKey, Vec<f16>>,
    file: File,
}

pub struct Backbone<'a> {
    pub pooler: &'a mut Pooler,
    pub transcriber: &'a Transcriber,
    /// The digest of the backbone's weights.
    pub digest: &'a str,
    pub layers: &'a [usize],
    pub is_abandoned: &'a dyn Fn() -> bool,
}

impl States {
    pub fn compute(backbone: Backbone, cases: &[Case], folder: &Path, progress: &OnProgress) -> Result<Self, Error> {
        let Backbone { pooler, transcriber, digest, layers, is_abandoned } = backbone;
        let size = Pooling::COUNT * pooler.width();
        let open = |layer: &usize| LayerStates::open(&folder.join(format!("{digest:.16}-{layer}")), size);
        let mut states = Self {
            width: pooler.width(),
            replies: Vec::new(),
            layers: layers.iter().map(open).collect::<Result<_, _>>()?,
        };

        let (mut waiting, total) = (Vec::new(), cases.iter().map(|case| case.replies.len()).sum());
        let mut done = 0;
        for (place, case) in cases.iter().enumerate() {
            if is_abandoned() {
                return Err(Error::Abandoned);
            }
            let passages = transcriber.passages(&case.conversation, &case.replies)?;
            states.replies.push(passages.iter().map(|passage| (key(passage), surface(passage))).collect());
            done += passages.len();
            waiting.extend(
                passages.into_iter().filter(|it| states.layers.iter().any(|layer| !layer.known.contains_key(&key(it)))),
            );
            if waiting.len() >= PASSAGES_AT_ONCE || place + 1 == cases.len() {
                for (passage, pooled) in waiting.iter().zip(pooler.pool(&waiting)?) {
                    if !pooled.states.iter().all(|value| value.is_finite()) {
                        return Err(Error::NotFinite);
                    }
                    states
                        .layers
                        .iter_mut()
                        .zip(pooled.states.chunks(size))
                        .try_for_each(|(layer, own)| layer.add(key(passage), own))?;
                }
                waiting.clear();
                progress("reading the replies", done, total);
            }
        }
        Ok(states)
    }

    /// Returns a head's inputs for one reply: its pooled states, followed by its surface features.
    pub fn of(&self, ReplyIndex { case, reply }: ReplyIndex) -> Vec<f32> {
        let ((key, surface), size) = (&self.replies[case][reply], Pooling::COUNT * self.width);
        let mut inputs = vec![0.0; self.layers.len() * size];
        inputs.chunks_mut(size).zip(&self.layers).for_each(|(own, layer)| layer.known[key].convert_to_f32_slice(own));
        inputs.extend(surface);
        inputs
    }
}

fn key(Passage { tokens, segments }: &Passage) -> PassageKey {
    let mut hasher = blake3::Hasher::new();
    hasher.update(bytemuck::cast_slice(tokens)).update(bytemuck::cast_slice(segments));
    hasher.finalize().as_bytes().as_chunks().0[0]
}

impl LayerStates {
    fn open(path: &Path, size: usize) -> io::Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(path)?;
        let record_bytes = (size_of::<PassageKey>() + size * size_of::<f16>()) as u64;
        let (records, mut reader, mut known) =
            (file.metadata()?.len() / record_bytes, BufReader::new(&file), HashMap::new());
        for _ in 0..records {
            let (mut key, mut states) = (PassageKey::default(), vec![f16::ZERO; size]);
            reader.read_exact(&mut key)?;
            reader.read_exact(bytemuck::cast_slice_mut(&mut states))?;
            known.insert(key, states);
        }
        // A kill may have left part of a record.
        file.set_len(records * record_bytes)?;
        Ok(Self { known, file })
    }

    fn add(&mut self, key: PassageKey, states: &[f32]) -> io::Result<()> {
        let states = Vec::from_iter(states.iter().map(|&value| f16::from_f32(value)));
        self.file.write_all(&[&key, bytemuck::cast_slice::<_, u8>(&states)].concat())?;
        self.known.insert(key, states);
        Ok(())
    }
}
