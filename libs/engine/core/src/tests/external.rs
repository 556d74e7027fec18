//! A model that another engine runs gives the events that it gives on ours.

use std::sync::Arc;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use gauntlet_checkpoint::AdapterWeights;
use gauntlet_testkit::{TinyModel, VOCABULARY, byte_token};
use gauntlet_text::Tokenizer;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use super::generation::{certain, engine_for};
use crate::external::{ExternalModel, Prompt, Sampled, Sampling};
use crate::*;

const SCRIPTS: [&str; 4] = ["plain. words", "<think>a.b</think> c.d", "<think>never. ending", "a.b</think>\nc. d"];

/// A prompt's first token chooses the script, and its length the place in it.
fn next_token(seen: &[u32]) -> u32 {
    let script = SCRIPTS[seen[0] as usize % SCRIPTS.len()].as_bytes();
    byte_token(*script.get(seen.len() - 1).unwrap_or(&b'x'))
}

/// It sends three tokens at a time, and stops at a stopping word even within a thought, as a real engine does.
struct Scripted;

impl ExternalModel for Scripted {
    fn sample(
        &self,
        Prompt { mut tokens, .. }: Prompt,
        sampling: Sampling,
    ) -> BoxStream<'static, Result<Sampled, Error>> {
        let start = tokens.len();
        let has_stopped = |new: &[u32]| !sampling.stopping_words.is_empty() && new.last() == Some(&byte_token(b'.'));
        while tokens.len() - start < sampling.max_tokens && !has_stopped(&tokens[start..]) {
            tokens.push(next_token(&tokens));
        }
        let piece =
            |tokens: &[u32]| Ok(Sampled { tokens: tokens.iter().map(|&it| (it, None)).collect(), cached_tokens: None });
        futures::stream::iter(Vec::from_iter(tokens[start..].chunks(3).map(piece))).boxed()
    }

    fn score_prompt(&self, _: Prompt, _: usize) -> BoxFuture<'_, Result<Vec<TokenScore>, Error>> {
        unreachable!("nothing is scored")
    }

    fn score_next(&self, _: Prompt, _: Vec<u32>) -> BoxFuture<'_, Result<(Vec<f32>, usize), Error>> {
        unreachable!("nothing is scored")
    }

    fn pass_chat(&self, _: Option<AdapterId>, _: Value) -> BoxStream<'static, Result<Value, Error>> {
        unreachable!("no tool is used")
    }

    fn load_adapter(&self, _: AdapterId, _: AdapterWeights) -> BoxFuture<'_, Result<(), Error>> {
        unreachable!("there is no adapter")
    }

    fn unload_adapter(&self, _: AdapterId) {}
}

async fn events(engine: &Engine, request: GenerateRequest) -> Vec<Event> {
    let (mut generation, mut events) = (engine.generate(&engine.admit().unwrap(), request).unwrap(), Vec::new());
    while !matches!(events.last(), Some(Event::Done(_))) {
        events.push(generation.next().await.unwrap());
    }
    events
}

#[tokio::test]
async fn stopping_words_and_the_limits_on_thoughts_and_answers_are_the_same() {
    let (model, mut random) = (TinyModel::llama(1), Xoshiro256PlusPlus::seed_from_u64(1));
    let ours = engine_for(&model, EngineConfig::default(), |seen| certain(next_token(seen)));
    let tokenizer = Arc::new(Tokenizer::load(model.path()).unwrap());
    let generator = ExternalGenerator {
        model: Arc::new(Scripted),
        context: 200,
        vocabulary: VOCABULARY,
        tokenizer,
        eos_tokens: [].into(),
    };
    let external = Engine::start_external(generator, None, EngineConfig::default()).unwrap();
    let mut thoughts = 0;
    for _ in 0..300 {
        let (budget, answer_tokens) = (random.random_range(0..20), random.random_range(1..15));
        let request = GenerateRequest {
            prompt: vec![random.random_range(20..24)],
            candidates: 1,
            max_tokens: random.random_range(1..45),
            stopping_words: Vec::from_iter([None, Some(".".to_owned())].choose(&mut random).cloned().flatten()),
            reasoning: random.random_bool(0.9).then(|| Reasoning { is_open: random.random(), budget, answer_tokens }),
            ..GenerateRequest::default()
        };
        let expected = events(&ours, request.clone()).await;
        thoughts += usize::from(matches!(expected.last(), Some(Event::Done(usage)) if usage.reasoning_tokens > 0));
        assert_eq!(events(&external, request.clone()).await, expected, "{request:?}");
    }
    assert!(thoughts > 100 && external.load().requests == 0);
}
