use std::num::NonZeroUsize;

use gauntlet_checkpoint::{AttentionParams, Heads};
use gauntlet_cpu::{Cpu, Kernels, Rows};
use gauntlet_engine::{AttentionMetadata, BLOCK_TOKENS, Backend, Batch, BlockCopy, CacheLayout, KvTables, KvView};

use crate::{check, random, rows};

fn plain_attention(heads: Heads, attention: AttentionParams, qkv: &Rows, batch: &Batch) -> Vec<f64> {
    let Heads { queries: heads, keys: kv_heads, size: head_dim } = heads;
    let capped = |score: f64| attention.cap.map_or(score, |cap| f64::from(cap) * (score / f64::from(cap)).tanh());
    let head = |row: usize, head: usize| qkv.row(row)[head * head_dim..][..head_dim].iter().map(|&x| f64::from(x));
    let mut out = Vec::new();
    for (row, view) in batch.views.iter().enumerate() {
        let slot = |at: usize| {
            view.blocks(&batch.kv.tables)[at / BLOCK_TOKENS] * BLOCK_TOKENS as u32 + (at % BLOCK_TOKENS) as u32
        };
        let seen: Vec<_> = (view.visible.saturating_sub(attention.window.unwrap_or(usize::MAX)).max(view.first)
            ..view.visible)
            .map(|at| batch.kv.slots.iter().position(|&other| other == slot(at)).unwrap())
            .collect();
        for query in 0..heads {
            let kv = query / (heads / kv_heads);
            let dot = |other| head(row, query).zip(head(other, heads + kv)).map(|(q, k)| q * k).sum::<f64>();
            let weights: Vec<_> =
                seen.iter().map(|&other| capped(dot(other) * f64::from(attention.scale)).exp()).collect();
            let mut mixed = vec![0.0; head_dim];
            for (&other, weight) in seen.iter().zip(&weights) {
                mixed
                    .iter_mut()
                    .zip(head(other, heads + kv_heads + kv))
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            out.extend(mixed.iter().map(|sum| sum / weights.iter().sum::<f64>()));
        }
    }
    out
}

#[test]
fn attention_matches_over_shared_and_scattered_blocks_that_held_nan() {
    let mut batch = Batch::default();
    batch.push(&[0; 37], 0, &[5, 2, 7]);
    batch.push(&[0; 3], 32, &[5, 2, 1]);
    batch.push(&[0; 18], 32, &[5, 2, 3, 0]);
    let encoder = batch.push(&[0; 19], 0, &[6, 4]);
    batch.views[encoder..].iter_mut().for_each(|view| view.visible = 19);
    // Past the end of a span.
    batch.push(&[0; 270], 0, &Vec::from_iter(8..25));
    // An encoder's local attention, in which the last tokens see nothing of the first span.
    let local = batch.push(&[0; 290], 0, &Vec::from_iter(25..44));
    batch.views[local..].iter_mut().for_each(|view| view.visible = 290);
    let views = batch.local_views(0, 21);
    assert_eq!([0, 100, 289].map(|at| views[local + at]).map(|it| it.first..it.visible), [0..22, 79..122, 268..290]);
    batch.views[local..].copy_from_slice(&views[local..]);

    for (queries, keys, size, narrow) in [(9, 3, 64, true), (2, 2, 12, false), (14, 1, 40, false)] {
        let (heads, width) = (Heads { queries, keys, size }, (queries + 2 * keys) * size);
        let qkv = rows(&random(1, batch.tokens.len() * width, 2.0), width);
        for (window, cap) in [(None, None), (Some(1), None), (Some(13), Some(2.0)), (Some(32), None)] {
            let attention = AttentionParams { window, cap, ..AttentionParams::plain(heads) };
            check(plain_attention(heads, attention, &qkv, &batch), if narrow { 2e-3 } else { 1e-5 }, |cpu, out| {
                let mut cache = cpu.cache(CacheLayout { layers: 2, heads, narrow }, 44).unwrap();
                let every_slot = KvTables { slots: (0..704).collect(), ..KvTables::default() };
                cpu.store(&mut cache, 1, &rows(&vec![f32::NAN; 704 * width], width), &every_slot);
                cpu.store(&mut cache, 1, &qkv, &batch.kv);
                cpu.attend(
                    &cache,
                    1,
                    &qkv,
                    AttentionMetadata { attention, views: &batch.views, tables: &batch.kv.tables },
                    out,
                );
            });
        }
    }
}

#[test]
fn a_token_gets_the_same_bits_alone_and_in_a_shared_prefix_group_that_straddles_spans() {
    // The candidates branch just before, at and after the end of a span, and end on either side of the next one.
    let (mut batch, prompt, mut free) = (Batch::default(), Vec::from_iter(0..33), 33..);
    batch.push(&[0; 520], 0, &prompt);
    let mut ends = Vec::new();
    for (shared, own) in [(15, 3), (15, 20), (16, 1), (17, 250), (31, 16), (31, 17), (32, 5), (20, 2)] {
        let table = Vec::from_iter((0..shared as u32).chain(free.by_ref().take(usize::div_ceil(own, BLOCK_TOKENS))));
        ends.push(batch.push(&vec![0; own], shared * BLOCK_TOKENS, &table) + own - 1);
    }
    let picked = Vec::from_iter(ends.into_iter().chain(250..275).chain(505..520).map(|row| row as u32));
    let views = Vec::from_iter(picked.iter().map(|&row| batch.views[row as usize]));

    for (queries, narrow) in [(1, true), (3, true), (2, false)] {
        let (heads, width) = (Heads { queries, keys: 1, size: 20 }, (queries + 2) * 20);
        let qkv = rows(&random(1, batch.tokens.len() * width, 2.0), width);
        for (window, cap) in [(None, None), (Some(3), None), (Some(256), Some(2.0)), (Some(300), None)] {
            let attention = AttentionParams { window, cap, ..AttentionParams::plain(heads) };
            let plain = plain_attention(heads, attention, &qkv, &batch);
            let expected = picked.iter().flat_map(|&row| plain.chunks(queries * 20).nth(row as usize).unwrap());
            check(expected.copied(), if narrow { 2e-3 } else { 1e-5 }, |cpu, out| {
                let mut cache = cpu.cache(CacheLayout { layers: 1, heads, narrow }, free.start as usize).unwrap();
                cpu.store(&mut cache, 0, &qkv, &batch.kv);
                let attend = |picked: &[u32], views: &[KvView], out: &mut Rows| {
                    let mut own = Rows::default();
                    cpu.gather(&qkv, picked, &mut own);
                    cpu.attend(&cache, 0, &own, AttentionMetadata { attention, views, tables: &batch.kv.tables }, out);
                };
                attend(&picked, &views, out);
                for token in 0..picked.len() {
                    let mut alone = Rows::default();
                    attend(&picked[token..=token], &views[token..=token], &mut alone);
                    assert_eq!(alone.values(), out.row(token), "token {token}, window {window:?}");
                }
            });
        }
    }
}

#[test]
fn a_late_peak_leaves_nothing_of_the_spans_before_it_and_an_early_one_of_those_after() {
    let (heads, tables) = (Heads { queries: 1, keys: 1, size: 1 }, Vec::from_iter(0..40));
    for (peak, narrow) in [0, 300, 639].into_iter().flat_map(|peak| [(peak, false), (peak, true)]) {
        let mut qkv = [[1.0, -1e4, -1.0]; 640];
        qkv[peak] = [1.0, 1e4, 7.0];
        let qkv = rows(qkv.as_flattened(), 3);
        check([7.0], 1e-4, |cpu, out| {
            let mut cache = cpu.cache(CacheLayout { layers: 1, heads, narrow }, tables.len()).unwrap();
            cpu.store(&mut cache, 0, &qkv, &KvTables { slots: (0..640).collect(), ..KvTables::default() });
            let views = &[KvView { table: 0, first: 0, visible: 640 }];
            cpu.attend(
                &cache,
                0,
                &qkv,
                AttentionMetadata { attention: AttentionParams::plain(heads), views, tables: &tables },
                out,
            );
        });
    }
}

#[test]
fn a_long_context_keeps_the_many_small_weights_behind_a_large_one() {
    let (heads, tokens) = (Heads { queries: 1, keys: 1, size: 1 }, 30_000);
    // Each later token weighs a 100,000th of the first, which is less than one step of 16 bits.
    let qkv = rows(&[vec![1.0, 1e5f32.ln(), -1.0], [1.0, 0.0, 1.0].repeat(tokens - 1)].concat(), 3);
    let (tables, rest) = (Vec::from_iter(0..tokens.div_ceil(BLOCK_TOKENS) as u32), (tokens - 1) as f64 / 1e5);
    for narrow in [false, true] {
        check([(rest - 1.0) / (rest + 1.0)], 3e-3, |cpu, out| {
            let mut cache = cpu.cache(CacheLayout { layers: 1, heads, narrow }, tables.len()).unwrap();
            cpu.store(&mut cache, 0, &qkv, &KvTables { slots: (0..tokens as u32).collect(), ..KvTables::default() });
            let views = &[KvView { table: 0, first: 0, visible: tokens }];
            cpu.attend(
                &cache,
                0,
                &qkv,
                AttentionMetadata { attention: AttentionParams::plain(heads), views, tables: &tables },
                out,
            );
        });
    }
}

#[test]
fn nan_in_a_query_key_or_value_reaches_only_those_who_see_it() {
    let (heads, mut batch) = (Heads { queries: 1, keys: 1, size: 1 }, Batch::default());
    batch.push(&[0; 3], 0, &[0]);
    for (kernels, narrow) in Kernels::available().into_iter().flat_map(|kernels| [(kernels, false), (kernels, true)]) {
        for (place, finite) in [(3, [true, false, true]), (4, [true, false, false]), (5, [true, false, false])] {
            let (cpu, mut out, mut qkv) = (Cpu::new(kernels, NonZeroUsize::MIN).unwrap(), Rows::default(), [1.0; 9]);
            qkv[place] = f32::NAN;
            let (mut cache, qkv) = (cpu.cache(CacheLayout { layers: 1, heads, narrow }, 1).unwrap(), rows(&qkv, 3));
            cpu.store(&mut cache, 0, &qkv, &batch.kv);
            let metadata = AttentionMetadata {
                attention: AttentionParams::plain(heads),
                views: &batch.views,
                tables: &batch.kv.tables,
            };
            cpu.attend(&cache, 0, &qkv, metadata, &mut out);
            assert_eq!(Vec::from_iter(out.values().iter().map(|value| value.is_finite())), finite, "{kernels} {place}");
        }
    }
}

#[test]
fn a_copy_takes_only_its_tokens_and_a_narrow_cache_holds_large_values() {
    let heads = Heads { queries: 1, keys: 1, size: 2 };
    let qkv = rows([[0.0, 0.0, 7e4, 1.0, 7e4, 3e4], [9.0; 6], [0.0; 6]].as_flattened(), 6);
    let batch = KvTables {
        slots: vec![0, 1, 17],
        copies: vec![BlockCopy { from: 0, to: 1, tokens: 1 }],
        ..KvTables::default()
    };
    check([3.5e4, 1.5e4], 1e-4, |cpu, out| {
        let mut cache = cpu.cache(CacheLayout { layers: 2, heads, narrow: true }, 2).unwrap();
        cpu.store(&mut cache, 1, &qkv, &batch);
        let metadata = AttentionMetadata {
            attention: AttentionParams::plain(heads),
            views: &[KvView { table: 0, first: 0, visible: 2 }],
            tables: &[1],
        };
        cpu.attend(&cache, 1, &qkv, metadata, out);
    });
}
