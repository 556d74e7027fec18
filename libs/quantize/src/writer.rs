//! An artifact's safetensors file. The header comes first and fixes every tensor's place, so they can be written
//! in any order, in pieces, and from several threads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::iter::repeat;
use std::os::unix::fs::FileExt;
use std::path::Path;

use gauntlet_checkpoint::quantization::Quantized;
use gauntlet_checkpoint::{
    Checkpoint, Coding, Dense, Dtype, Format, FusedTensor, HEAD_MODULE, Network, WEIGHTS_FILE, part,
};
use half::f16;
use rayon::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::Error;
use crate::plan::Plan;

/// How many weights one task takes: few enough to stay in the cache between being read and being written.
const PIECE: usize = 1 << 18;

pub struct ArtifactWriter {
    file: File,
    offsets: BTreeMap<String, usize>,
    tied_embedding: Option<String>,
    /// The modules whose codes are packed into 32-bit words.
    packed: BTreeSet<String>,
}

/// Returns the embedding if the head is tied to it. In `transformers` a tied head shares the embedding's codes, but
/// needs its own copy of the scales.
pub fn tied_embedding(checkpoint: &Checkpoint) -> Option<&Dense> {
    match checkpoint.network() {
        Network::Decoder(decoder) if decoder.head.is_none() => Some(&decoder.embedding),
        _ => None,
    }
}

/// Whether a matrix's codes are packed into 32-bit words. vLLM reads a layer's integers in no other form. An embedding's
/// are left as bytes, which `transformers` can tie to a head.
pub fn is_packed(format: Format, in_block: bool) -> bool {
    format == Format::Int4 || (format == Format::Int8 && in_block)
}

fn name(module: &str, part: &str) -> String {
    format!("{module}.{part}")
}

impl ArtifactWriter {
    /// Writes the header, and the tensors that stay as they are.
    pub fn create(folder: &Path, source: &Checkpoint, plan: &Plan) -> Result<Self, Error> {
        let tied_embedding = tied_embedding(source).map(|dense| dense.module.clone());
        let mut kept: Vec<_> = source.network().vectors().into_iter().map(|(name, _)| name).collect();
        let (mut tensors, mut packed) = (Vec::new(), BTreeSet::new());
        let stacks = source.network().stacks();
        for (dense, in_block) in stacks.flat_map(|(stack, in_block)| stack.into_iter().zip(repeat(in_block))) {
            let Dense { module, rows, columns, .. } = dense;
            let Some(Coding { format, group, scales }) = plan.stored(dense) else {
                kept.push(dense.weight());
                continue;
            };
            packed.extend(is_packed(format, in_block).then(|| module.clone()));
            match format {
                _ if packed.contains(module) => tensors.extend([
                    (name(module, part::PACKED), Dtype::I32, vec![*rows, (columns * format.bits()).div_ceil(32)]),
                    (name(module, part::SHAPE), Dtype::I64, vec![2]),
                ]),
                Format::Fp8 => tensors.push((dense.weight(), Dtype::F8_E4M3, vec![*rows, *columns])),
                _ => tensors.push((dense.weight(), Dtype::I8, vec![*rows, *columns])),
            }
            let owners = [Some(module.as_str()), (tied_embedding.as_ref() == Some(module)).then_some(HEAD_MODULE)];
            tensors.extend(
                owners.iter().flatten().map(|owner| (name(owner, part::SCALE), scales, vec![*rows, columns / group])),
            );
        }
        for name in &kept {
            let (dtype, shape) = source.tensor_layout(name)?;
            tensors.push((name.clone(), dtype, shape));
        }

        let fused = Vec::from_iter(source.fused_tensors().into_iter().filter_map(|it| fuse(it, &mut tensors)));
        let (header, mut offsets) = lay_out(tensors)?;
        for (FusedTensor { name, parts, .. }, part_bytes) in fused {
            offsets.extend(parts.into_iter().zip((offsets[&name]..).step_by(part_bytes)));
        }
        let writer = Self { file: File::create(folder.join(WEIGHTS_FILE))?, offsets, tied_embedding, packed };
        writer.file.write_all_at(&header, 0)?;
        for name in kept {
            let tensor = source.tensor(&name)?;
            if !tensor.is_finite() {
                return Err(gauntlet_checkpoint::quantization::Error::NotFinite(name).into());
            }
            writer.write(&name, 0, tensor.bytes())?;
        }
        Ok(writer)
    }

    /// Rounds a matrix of the source, or copies its codes.
    pub fn convert(&self, source: &Checkpoint, dense: &Dense, coding: Coding) -> Result<(), Error> {
        let height = PIECE.div_ceil(dense.columns);
        (0..dense.rows).into_par_iter().step_by(height).try_for_each(|first| {
            let rows = source.rows(dense, first as u32..dense.rows.min(first + height) as u32)?;
            self.put(dense, first, &Quantized::load(&rows, coding)?)
        })
    }

    /// Writes some rows of a matrix.
    pub fn put(&self, dense: &Dense, first_row: usize, rows: &Quantized) -> Result<(), Error> {
        let (module, columns) = (&dense.module, dense.columns);
        if self.packed.contains(module) {
            let packed = pack(rows);
            self.write(&name(module, part::PACKED), first_row * packed.len() / rows.rows, &packed)?;
            self.write(
                &name(module, part::SHAPE),
                0,
                [dense.rows, columns].map(|side| (side as i64).to_le_bytes()).as_flattened(),
            )?;
        } else {
            self.write(&dense.weight(), first_row * columns, bytemuck::cast_slice(&rows.codes))?;
        }
        // Each scale is exactly representable in its stored type, so nothing is rounded here.
        let scales: Vec<_> = match rows.coding.scales {
            Dtype::BF16 => {
                rows.scales.iter().flat_map(|scale| ((scale.to_bits() >> 16) as u16).to_le_bytes()).collect()
            }
            Dtype::F16 => rows.scales.iter().flat_map(|&scale| f16::from_f32(scale).to_le_bytes()).collect(),
            _ => rows.scales.iter().flat_map(|scale| scale.to_le_bytes()).collect(),
        };
        let offset = first_row * scales.len() / rows.rows;
        if self.tied_embedding.as_ref() == Some(module) {
            self.write(&name(HEAD_MODULE, part::SCALE), offset, &scales)?;
        }
        Ok(self.write(&name(module, part::SCALE), offset, &scales)?)
    }

    fn write(&self, tensor: &str, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, (self.offsets[tensor] + offset) as u64)
    }
}

type TensorLayout = (String, Dtype, Vec<usize>);

/// Puts `fused` in place of its parts, if they are all floats of one type. Also returns the bytes of each part.
fn fuse(fused: FusedTensor, tensors: &mut Vec<TensorLayout>) -> Option<(FusedTensor, usize)> {
    let names = BTreeSet::from_iter(&fused.parts);
    let parts = Vec::from_iter(tensors.iter().filter(|(name, ..)| names.contains(name)));
    let &&(_, dtype, ref shape) = parts.first()?;
    if parts.len() < names.len() || dtype.bitsize() < 16 || parts.iter().any(|part| part.1 != dtype) {
        return None;
    }
    let (rows, columns) = (shape[0], shape[1]);
    tensors.retain(|(name, ..)| !names.contains(name));
    tensors.push((fused.name.clone(), dtype, vec![fused.experts, rows * fused.parts.len() / fused.experts, columns]));
    Some((fused, rows * columns * dtype.bitsize() / 8))
}

/// Offsets each code by half its range, and fills each row's little-endian words from their low bits up.
fn pack(Quantized { coding, rows, columns, codes, .. }: &Quantized) -> Vec<u8> {
    let row_bytes = (columns * coding.format.bits()).div_ceil(32) * 4;
    let mut packed = vec![0; rows * row_bytes];
    for (bytes, codes) in packed.chunks_mut(row_bytes).zip(codes.chunks(*columns)) {
        if coding.format == Format::Int4 {
            let byte = |pair: &[i8]| pair.iter().rev().fold(0, |byte, &code| byte << 4 | (code + 8) as u8);
            bytes.iter_mut().zip(codes.chunks(2)).for_each(|(out, pair)| *out = byte(pair));
        } else {
            bytes.iter_mut().zip(codes).for_each(|(out, &code)| *out = code as u8 ^ 0x80);
        }
    }
    packed
}

/// The header, and where each tensor begins in the file.
fn lay_out(mut tensors: Vec<TensorLayout>) -> io::Result<(Vec<u8>, BTreeMap<String, usize>)> {
    // The widest types come first, so that every tensor is aligned.
    tensors.sort_by_key(|(_, dtype, _)| Reverse(dtype.bitsize()));
    let (mut placed, mut end) = (Vec::new(), 0);
    for (name, dtype, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        placed.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), placed.clone());
    let mut json = serde_json::to_vec(&metadata.map_err(io::Error::other)?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    let header = [&(json.len() as u64).to_le_bytes(), json.as_slice()].concat();
    let offsets = placed.into_iter().map(|(name, info)| (name, header.len() + info.data_offsets.0)).collect();
    Ok((header, offsets))
}
