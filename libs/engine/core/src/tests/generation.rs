//! The engine around a model whose logits the test dictates.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use gauntlet_checkpoint::Checkpoint;
use gauntlet_testkit::{TinyModel, VOCABULARY, byte_token};
use gauntlet_text::Tokenizer;
use serde_json::json;

use super::TokenCache;
use crate::models::{CausalModel, DecoderShape};
use crate::*;

const PADDED_VOCABULARY: usize = VOCABULARY + 20;
const BLOCKS: usize = 4;

struct Scripted<F> {
    logits_after: F,
    cache: TokenCache,
}

impl<F: FnMut(&[u32]) -> Vec<f32> + Send> CausalModel for Scripted<F> {
    fn shape(&self) -> DecoderShape {
        DecoderShape {
            vocabulary: PADDED_VOCABULARY,
            context: 200,
            cache: CacheShape::of_blocks(BLOCKS),
            cache_bytes: 0,
        }
    }

    fn forward(&mut self, batch: &Batch, take: &mut dyn FnMut(&[f32])) -> Result<(), Fault> {
        self.cache.run(batch).iter().for_each(|seen| take(&(self.logits_after)(seen)));
        Ok(())
    }
}

pub fn engine_for(
    model: &TinyModel,
    config: EngineConfig,
    logits_after: impl FnMut(&[u32]) -> Vec<f32> + Send + 'static,
) -> Engine {
    let generator = Generator {
        decoder: Box::new(Scripted { logits_after, cache: TokenCache::new(CacheShape::of_blocks(BLOCKS)) }),
        tokenizer: Arc::new(Tokenizer::load(model.path()).unwrap()),
        eos_tokens: Checkpoint::open(model.path()).unwrap().listing().eos_tokens.clone(),
    };
    Engine::start(Some(generator), None, config).unwrap()
}

fn engine(logits_after: impl FnMut(&[u32]) -> Vec<f32> + Send + 'static) -> Engine {
    engine_for(&TinyModel::llama(1), EngineConfig::default(), logits_after)
}

pub fn certain(token: u32) -> Vec<f32> {
    (0..PADDED_VOCABULARY as u32).map(|other| if other == token { 50.0 } else { 0.0 }).collect()
}

fn repeat_last(seen: &[u32]) -> Vec<f32> {
    certain(*seen.last().unwrap())
}

fn request(prompt: &[u32], max_tokens: usize) -> GenerateRequest {
    GenerateRequest { prompt: prompt.into(), candidates: 1, max_tokens, ..GenerateRequest::default() }
}

fn start(engine: &Engine, request: GenerateRequest) -> Result<Generation, Error> {
    engine.generate(&engine.admit()?, request)
}

type Written = (Vec<u32>, String, Option<FinishReason>);

async fn finish(mut generation: Generation, candidates: usize) -> Result<Vec<Written>, Error> {
    let mut written = vec![Written::default(); candidates];
    while let Event::Token { candidate, token, text, finish, .. } = generation.next().await? {
        written[candidate].0.push(token);
        written[candidate].1 += &text;
        written[candidate].2 = finish;
    }
    Ok(written)
}

async fn run(engine: &Engine, request: GenerateRequest) -> Result<Written, Error> {
    Ok(finish(start(engine, request)?, 1).await?.remove(0))
}

#[tokio::test]
async fn stops_on_the_eos_of_the_config_the_generation_config_or_the_tokenizer() {
    let model = TinyModel::llama(1);
    model.set("generation_config.json", "eos_token_id", json!([2, 7]));
    model.set("tokenizer_config.json", "eos_token", json!("A"));
    let engine = engine_for(&model, EngineConfig::default(), repeat_last);
    for eos in [2, 7, byte_token(b'A')] {
        assert_eq!(run(&engine, request(&[eos], 3)).await, Ok((vec![eos], String::new(), Some(FinishReason::Stop))));
        let (tokens, _, finish) =
            run(&engine, GenerateRequest { ignore_eos: true, ..request(&[eos], 3) }).await.unwrap();
        assert_eq!((tokens, finish), (vec![eos; 3], Some(FinishReason::Length)));
    }
}

#[tokio::test]
async fn a_stopping_word_may_be_text_or_a_special_token() {
    let script: Vec<u32> = b"aSTOPHERE!".map(byte_token).into_iter().chain([gauntlet_testkit::BOS]).collect();
    let engine = engine(move |seen| certain(script[seen.len() - 1]));
    for (word, max_tokens, text, finish) in [
        ("STOPHERE", 20, "a", FinishReason::Stop),
        ("STOPHERE", 5, "aSTOP", FinishReason::Length),
        ("<s>", 20, "aSTOPHERE!", FinishReason::Stop),
    ] {
        let written = run(&engine, GenerateRequest { stopping_words: vec![word.into()], ..request(&[9], max_tokens) })
            .await
            .unwrap();
        assert_eq!((written.1.as_str(), written.2), (text, Some(finish)));
    }
}

#[tokio::test]
async fn a_thought_whose_tags_are_plain_text_is_closed_at_its_budget() {
    let engine = engine(|seen| {
        let opening = b"\n<think>".map(byte_token);
        let has_closed = seen.contains(&byte_token(b'/'));
        certain(opening.get(seen.len() - 1).copied().unwrap_or(byte_token(if has_closed { b'y' } else { b'.' })))
    });
    let reasoning = Some(Reasoning { is_open: false, budget: 11, answer_tokens: 9 });
    let request = GenerateRequest { reasoning, stopping_words: vec!["\n".into(), ".".into()], ..request(&[9], 40) };
    let (tokens, text, finish) = run(&engine, request).await.unwrap();
    assert_eq!(tokens, b"\n<think>...\n</think>\n\nyyyyyyyyy".map(byte_token));
    assert_eq!((text.as_str(), finish), ("yyyyyyyyy", Some(FinishReason::Length)));
}

#[tokio::test]
async fn candidates_differ_and_every_seed_repeats() {
    let engine = engine(|_| vec![0.0; PADDED_VOCABULARY]);
    let mut runs = Vec::new();
    for seed in [42, 0, u64::MAX] {
        let request = GenerateRequest { candidates: 4, seed, ignore_eos: true, ..request(&[9], 16) };
        let first = finish(start(&engine, request.clone()).unwrap(), 4).await.unwrap();
        assert_eq!(first, finish(start(&engine, request).unwrap(), 4).await.unwrap());
        runs.extend(first.into_iter().map(|written| written.0));
    }
    assert_eq!(runs.iter().collect::<std::collections::BTreeSet<_>>().len(), 12);
}

#[tokio::test]
async fn padding_is_never_sampled_and_nan_fails_only_its_request() {
    let engine = engine(|seen| {
        let mut logits = certain(VOCABULARY as u32 + 10);
        logits[8] = if seen[0] == 13 { f32::NAN } else { 30.0 };
        logits
    });
    assert_eq!(run(&engine, request(&[13], 2)).await, Err(Error::NotFinite));
    assert_eq!(run(&engine, request(&[9], 2)).await.unwrap().0, [8, 8]);
}

#[tokio::test]
async fn a_prompt_too_large_for_the_cache_is_refused_and_the_next_is_served() {
    let engine = engine(repeat_last);
    let Err(Error::Invalid(message)) = start(&engine, request(&[9; 100], 1)) else { panic!("accepted") };
    assert!(["prompt:", "112", "64"].iter().all(|part| message.contains(part)), "{message}");
    assert_eq!(run(&engine, request(&[9; 8], 2)).await.unwrap().0, [9, 9]);
}

#[tokio::test]
async fn a_request_with_all_the_room_that_is_left_is_served_and_one_token_more_is_not() {
    let engine = engine(repeat_last);
    for (prompt, candidates) in [(1, 1), (16, 3), (21, 2), (47, 1), (60, 4)] {
        let room = engine.room_after(prompt, candidates).max(1);
        let with = |max_tokens| start(&engine, GenerateRequest { candidates, ..request(&vec![9; prompt], max_tokens) });
        assert!(finish(with(room).unwrap(), candidates).await.is_ok() && with(room + 1).is_err());
    }
}

/// An engine that waits in its first step until the sender is dropped.
fn held_engine(config: EngineConfig) -> (Engine, mpsc::Sender<()>) {
    let (release, gate) = mpsc::channel();
    let logits_after = move |seen: &[u32]| {
        gate.recv().unwrap_err();
        repeat_last(seen)
    };
    (engine_for(&TinyModel::llama(1), config, logits_after), release)
}

#[tokio::test]
async fn requests_past_the_queues_limit_are_refused_at_once() {
    let (engine, release) = held_engine(EngineConfig { requests: 4, ..EngineConfig::default() });
    let (accepted, refused): (Vec<_>, Vec<_>) =
        (0..10).map(|_| start(&engine, request(&[9], 2))).partition(Result::is_ok);
    assert_eq!(refused.into_iter().map(Result::err).collect::<Vec<_>>(), vec![Some(Error::QueueFull(4)); 6]);
    drop(release);
    for generation in accepted {
        assert!(finish(generation.unwrap(), 1).await.is_ok());
    }
    assert_eq!(engine.load(), EngineLoad { requests: 0, waiting: 0, blocks_in_use: 0, blocks: BLOCKS });
}

#[tokio::test]
async fn a_panic_ends_open_requests_and_marks_the_engine_stopped() {
    let engine = engine(|_| panic!("a bug in a kernel"));
    assert_eq!(run(&engine, request(&[9], 2)).await, Err(Error::Stopped));
    engine.stopped().cancelled().await;
    assert_eq!(start(&engine, request(&[9], 2)).err(), Some(Error::Stopped));
}

#[tokio::test]
async fn a_stall_ends_open_and_queued_requests_and_marks_the_engine_stopped() {
    let (engine, _release) =
        held_engine(EngineConfig { stall_timeout: Duration::from_millis(200), ..EngineConfig::default() });
    let (open, queued) = (start(&engine, request(&[9], 2)).unwrap(), start(&engine, request(&[8], 2)).unwrap());
    assert_eq!(finish(open, 1).await, Err(Error::Stopped));
    assert_eq!(finish(queued, 1).await, Err(Error::Stopped));
    assert!(engine.stopped().is_cancelled());
}
