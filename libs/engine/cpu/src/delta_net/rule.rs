//! The delta rule, token by token.
//!
//! The columns of a state do not affect each other, so it is stored in strips that each stay in the first-level cache
//! through all the tokens. One pass over a strip updates it for a token, reads it with that token's query, and reads it
//! with the next token's key. The chunked form of the rule would change a result's bits with the size of a step.

use crate::simd::{LANES, Simd};

/// Two vectors give four independent sums, which hides the latency of a multiply-add.
const STRIP_VECTORS: usize = 2;
pub const STRIP_COLUMNS: usize = STRIP_VECTORS * LANES;

/// A strip has one of these for each dimension of a key.
pub type StripRow = [[f32; LANES]; STRIP_VECTORS];

/// What one token does to one value head's state.
#[derive(Clone, Copy)]
pub struct Rates {
    pub decay: f32,
    pub strength: f32,
}

/// One head's inputs, token after token.
pub struct Tokens<'a> {
    /// These two have `stride` numbers for each token.
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub stride: usize,
    pub rates: &'a [Rates],
}

/// Advances a value head's state through the tokens, and replaces each token's value with its output.
#[inline(always)]
pub fn advance<S: Simd>(
    simd: S,
    state: &mut [StripRow],
    key_size: usize,
    tokens: &Tokens<'_>,
    values: &mut [StripRow],
) {
    let (strips, last) = (state.len() / key_size, tokens.rates.len() - 1);
    let of_token = |token: usize| token * tokens.stride..token * tokens.stride + key_size;
    for (index, strip) in state.chunks_exact_mut(key_size).enumerate() {
        let mut recalled = recall(simd, strip, &tokens.keys[of_token(0)]);
        for (token, rates) in tokens.rates.iter().enumerate() {
            let (value, decay) = (&mut values[token * strips + index], simd.splat(rates.decay));
            let mut change = recalled;
            for vector in 0..STRIP_VECTORS {
                let error = simd.sub(simd.load(&value[vector]), simd.mul(recalled[vector], decay));
                change[vector] = simd.mul(error, simd.splat(rates.strength));
            }
            let (key, query) = (&tokens.keys[of_token(token)], &tokens.queries[of_token(token)]);
            let output;
            [output, recalled] = if token == last {
                update::<S, true>(simd, strip, decay, change, [key, query, key])
            } else {
                update::<S, false>(simd, strip, decay, change, [key, query, &tokens.keys[of_token(token + 1)]])
            };
            for vector in 0..STRIP_VECTORS {
                value[vector] = simd.to_array(output[vector]);
            }
        }
    }
}

/// Returns keyᵀ × strip, summed in the same order as in [`update`].
#[inline(always)]
fn recall<S: Simd>(simd: S, strip: &[StripRow], key: &[f32]) -> [S::Floats; STRIP_VECTORS] {
    let mut sums = [simd.splat(0.0); STRIP_VECTORS];
    for (row, &key) in strip.iter().zip(key) {
        for vector in 0..STRIP_VECTORS {
            sums[vector] = simd.mul_add(simd.load(&row[vector]), simd.splat(key), sums[vector]);
        }
    }
    sums
}

/// Sets the strip to decay × strip + key ⊗ change, and returns its products with the query and with the next key. The
/// last token has no next key, and prefetches the next strip instead, since a decoding step is bound by memory.
#[inline(always)]
fn update<S: Simd, const IS_LAST: bool>(
    simd: S,
    strip: &mut [StripRow],
    decay: S::Floats,
    change: [S::Floats; STRIP_VECTORS],
    [key, query, next_key]: [&[f32]; 3],
) -> [[S::Floats; STRIP_VECTORS]; 2] {
    let ([mut output, mut recalled], rows) = ([[simd.splat(0.0); STRIP_VECTORS]; 2], strip.len());
    for (((row, &key), &query), &next_key) in strip.iter_mut().zip(key).zip(query).zip(next_key) {
        for vector in 0..STRIP_VECTORS {
            let updated = simd.mul_add(simd.splat(key), change[vector], simd.mul(simd.load(&row[vector]), decay));
            row[vector] = simd.to_array(updated);
            output[vector] = simd.mul_add(updated, simd.splat(query), output[vector]);
            if IS_LAST {
                simd.prefetch_far((&raw const row[vector]).wrapping_add(rows * STRIP_VECTORS).cast());
            } else {
                recalled[vector] = simd.mul_add(updated, simd.splat(next_key), recalled[vector]);
            }
        }
    }
    [output, recalled]
}
