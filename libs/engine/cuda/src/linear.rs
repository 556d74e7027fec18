//! A linear layer takes three launches: round the inputs, multiply, and apply the epilogue to the sums. The first and
//! the last are fused with neighbouring row operations. This table shows which kernel multiplies:
//!
//! | Weights | Up to 32 tokens | Up to 512 | More |
//! |---|---|---|---|
//! | bf16 | cuBLASLt | The same | The same |
//! | fp8, from `sm_89` | cuBLASLt, with fp8 inputs | The same | The same |
//! | int4, int8, and fp8 below `sm_89` | `product.cu` | `staged_product.cu` | Decoded to bf16 for cuBLASLt |

use gauntlet_checkpoint::{Activation, Format};
use gauntlet_engine::{Fault, Output};
use half::bf16;

use crate::driver::{BlasCall, BlasShape, DeviceBuffer};
use crate::encoding::{Ptr, encode_all};
use crate::fusion::RowOp;
use crate::launcher::Launch;
use crate::params::{
    self, Encode, Epilogue, Expand, FORMAT_FP8, PRODUCT_ROWS, PRODUCT_THREADS, Product, STAGED_FIXED_BYTES,
    STAGED_ROWS, STAGED_TOKEN_BYTES, STAGED_TOKENS_IN_PAIRS, WARP,
};
use crate::step::Step;
use crate::{FastPath, Matrix, Rows};

/// Up to this many tokens, quantized weights go through our kernels. Decoding them for cuBLASLt moves 5 to 8 times their
/// bytes, which pays only where the arithmetic takes longer still.
const MOST_OWN_TOKENS: usize = 512;
/// The most tokens that a block of the unstaged product takes.
const FEW_TOKENS: usize = 32;
/// The kernels' names, by format and then for 8, 16 and 32 tokens at a time.
const PRODUCTS: [[&str; 3]; 4] = [
    ["product_bf16_8", "product_bf16_16", "product_bf16_32"],
    ["product_fp8_8", "product_fp8_16", "product_fp8_32"],
    ["product_int8_8", "product_int8_16", "product_int8_32"],
    ["product_int4_8", "product_int4_16", "product_int4_32"],
];
/// The staged kernels' names, by format and then for each multiple of `STAGED_TOKENS` up to four.
const STAGED: [[&str; 4]; 3] = [
    ["staged_fp8_64", "staged_fp8_128", "staged_fp8_192", "staged_fp8_256"],
    ["staged_int8_64", "staged_int8_128", "staged_int8_192", "staged_int8_256"],
    ["staged_int4_64", "staged_int4_128", "staged_int4_192", "staged_int4_256"],
];
const STAGED_TOKENS: usize = 64;
/// A split of the staged product has at least this many steps, or filling its buffers would take most of its time.
const LEAST_STAGED_STEPS: usize = 4;
pub const PRODUCT_WARPS: usize = PRODUCT_THREADS / WARP;
/// Columns are split until there are this many blocks for each multiprocessor, or a warp has only two steps.
const BLOCKS_WANTED: usize = 4;
const EXPAND_THREADS: usize = 256;

/// Scratch buffers that all linear layers share. Each layer is done with them before the next begins.
#[derive(Default)]
pub struct Products {
    inputs: DeviceBuffer,
    input_scales: DeviceBuffer,
    expanded: DeviceBuffer,
    sums: DeviceBuffer,
}

impl Products {
    /// `updates` is null unless adapters change the product.
    pub fn apply(
        &mut self,
        step: &mut Step,
        input: &Rows,
        matrix: &Matrix,
        updates: Ptr<f32>,
        mode: Output,
        out: &mut Rows,
    ) -> Result<(), Fault> {
        assert_eq!(input.values().width, matrix.layout.inputs);
        let (weights, tokens, for_blas) = (matrix.weights(), input.padded(), blas_shape(step, matrix, input.padded())?);
        let in_fp8 = for_blas.is_some_and(|shape| shape.fp8);
        let inputs = self.inputs.take::<bf16>(&step.context, tokens * weights.columns)?;
        let input_scales = if in_fp8 { self.input_scales.take(&step.context, tokens)? } else { Ptr::default() };
        let encode =
            Encode { input: input.values(), columns: weights.columns, out: inputs.cast(), scales: input_scales };
        step.row_op(tokens, RowOp::Encode(encode));

        let sums = match for_blas {
            Some(shape) => self.by_blas(step, matrix, shape)?,
            None if matrix.layout.format.is_some()
                && tokens > FEW_TOKENS
                && step.paths.contains(&FastPath::TensorProducts) =>
            {
                self.by_stages(step, matrix, tokens)?
            }
            None => self.by_our_kernel(step, matrix, tokens)?,
        };
        let (activation, cap) = matrix.activation.map_or((0, 0.0), activation_number);
        let epilogue = Epilogue {
            stride: weights.rows,
            weight_scales: weights.row_scales,
            input_scales,
            updates,
            bias: matrix.bias.start(),
            activation,
            cap,
            gated: matrix.layout.sides == 2,
            add: mode == Output::Add,
            out: out.reshape(step, input.count(), matrix.layout.outputs)?,
            ..sums
        };
        step.row_op(tokens, RowOp::Epilogue(epilogue));
        Ok(())
    }

    fn by_blas(&mut self, step: &mut Step, matrix: &Matrix, shape: BlasShape) -> Result<Epilogue, Fault> {
        let mut weights = matrix.weights().codes.cast();
        if matrix.layout.format.is_some() && !shape.fp8 {
            let out = self.expanded.take(&step.context, shape.rows * shape.columns)?;
            let threads = (shape.columns / 8).next_multiple_of(WARP).min(EXPAND_THREADS);
            step.kernel("expand", [shape.rows, 1, 1], threads, &Expand { weights: matrix.weights(), out });
            weights = out.cast();
        }
        let sums = self.take_sums(step, [1, shape.tokens * shape.rows], shape.narrow_sums)?;
        step.push(Launch::Blas(BlasCall { shape, weights, inputs: self.inputs.start(), sums: self.sums.start() }));
        Ok(sums)
    }

    fn by_stages(&mut self, step: &mut Step, matrix: &Matrix, tokens: usize) -> Result<Epilogue, Fault> {
        let (weights, groups) = (matrix.weights(), tokens.div_ceil(STAGED[0].len() * STAGED_TOKENS));
        let (size, tiles) =
            (tokens.div_ceil(groups).next_multiple_of(STAGED_TOKENS), weights.rows.div_ceil(STAGED_ROWS));
        // Each split writes all its sums and has them read back, so there are no more than fill the GPU once.
        let room = step.multiprocessors * if size <= STAGED_TOKENS_IN_PAIRS { 2 } else { 1 };
        let splits = (room / (groups * tiles)).min(matrix.layout.steps() / LEAST_STAGED_STEPS).max(1);
        let sums = self.take_sums(step, [splits, tokens * weights.rows], splits == 1 && has_narrow_sums(matrix))?;
        let product =
            Product { weights, inputs: self.inputs.start(), tokens, sums: sums.sums, narrow_sums: sums.narrow_sums };
        step.push(Launch::Kernel {
            name: STAGED[weights.format - FORMAT_FP8][size / STAGED_TOKENS - 1],
            blocks: [tokens.div_ceil(size), tiles, splits],
            threads: PRODUCT_THREADS,
            shared_bytes: STAGED_FIXED_BYTES + STAGED_TOKEN_BYTES * size,
            params: encode_all([&product]),
        });
        Ok(sums)
    }

    /// Returns an epilogue with only the location of the sums filled in. Narrow sums cannot be split.
    fn take_sums(&mut self, step: &Step, [splits, count]: [usize; 2], is_narrow: bool) -> Result<Epilogue, Fault> {
        Ok(match is_narrow {
            true => Epilogue { narrow_sums: self.sums.take(&step.context, count)?, ..Epilogue::default() },
            false => Epilogue { sums: self.sums.take(&step.context, splits * count)?, splits, ..Epilogue::default() },
        })
    }

    fn by_our_kernel(&mut self, step: &mut Step, matrix: &Matrix, tokens: usize) -> Result<Epilogue, Fault> {
        let weights = matrix.weights();
        let (name, blocks) = if step.paths.contains(&FastPath::TensorProducts) {
            let size = tokens.next_power_of_two().clamp(8, FEW_TOKENS);
            let (groups, bands) = (tokens.div_ceil(size), weights.rows / PRODUCT_ROWS);
            let most_splits = (matrix.layout.steps() / (2 * PRODUCT_WARPS)).max(1);
            let splits = (BLOCKS_WANTED * step.multiprocessors).div_ceil(groups * bands).min(most_splits);
            (PRODUCTS[weights.format][(size / 8).ilog2() as usize], [groups, bands, splits])
        } else {
            ("product_plain", [tokens, weights.rows / PRODUCT_WARPS, 1])
        };
        let sums = self.take_sums(step, [blocks[2], tokens * weights.rows], false)?;
        let product =
            Product { weights, inputs: self.inputs.start(), tokens, sums: sums.sums, narrow_sums: Ptr::default() };
        step.kernel(name, blocks, PRODUCT_THREADS, &product);
        Ok(sums)
    }
}

/// Gated layers have by far the widest sums, and feed no logit or residual directly, so their sums can be bf16.
fn has_narrow_sums(matrix: &Matrix) -> bool {
    matrix.layout.sides == 2
}

/// Returns the shape to give cuBLASLt, or `None` if our own kernel should multiply.
fn blas_shape(
    step: &mut Step,
    matrix @ Matrix { layout, .. }: &Matrix,
    tokens: usize,
) -> Result<Option<BlasShape>, Fault> {
    let has = |path| step.paths.contains(&path);
    let fp8 = layout.format == Some(Format::Fp8) && has(FastPath::CublasFp8);
    let is_ours = layout.format.is_some() && tokens <= MOST_OWN_TOKENS && has(FastPath::TensorProducts);
    let is_wanted = fp8 || (has(FastPath::CublasBf16) && !is_ours);
    let Some(blas) = step.launcher.blas.as_mut().filter(|_| is_wanted) else { return Ok(None) };
    let shape =
        BlasShape { fp8, narrow_sums: has_narrow_sums(matrix), rows: layout.rows(), columns: layout.columns(), tokens };
    Ok(blas.supports(shape)?.then_some(shape))
}

/// Returns the kernel's code for an activation, and its cap.
pub fn activation_number(activation: Activation) -> (usize, f32) {
    match activation {
        Activation::Silu => (params::SILU, 0.0),
        Activation::Gelu => (params::GELU, 0.0),
        Activation::GeluTanh => (params::GELU_TANH, 0.0),
        Activation::Relu => (params::RELU, 0.0),
        Activation::Tanh => (params::SOFT_CAP, 1.0),
        Activation::SoftCap(cap) => (params::SOFT_CAP, cap),
    }
}
