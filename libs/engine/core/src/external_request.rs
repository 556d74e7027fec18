//! Answers a request from an external model's tokens.
//!
//! Each candidate is a request of its own there, so that it can end by itself. The other engine's prefix cache shares
//! their prompt.

use std::sync::Arc;

use async_stream::try_stream;
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, TryStreamExt};
use rand::Rng;

use crate::candidate_writer::CandidateWriter;
use crate::external::{ExternalModel, Prompt, Sampling};
use crate::{Adapter, Error, Event, GenerateRequest, Ticket, TokenScore, Usage};

pub type Events = BoxStream<'static, Result<Event, Error>>;

pub struct ExternalRequest {
    pub model: Arc<dyn ExternalModel>,
    pub request: GenerateRequest,
    pub adapter: Option<Adapter>,
}

impl ExternalRequest {
    pub fn events(self, writers: Vec<CandidateWriter>, ticket: Ticket) -> Events {
        let this = Arc::new(self);
        Box::pin(try_stream! {
            // The other engine does not say how long a request waited in its queue.
            ticket.start();
            let (scores, mut cached) = this.scores().await?;
            for event in scores {
                yield event;
            }
            let mut total = Usage { prompt_tokens: this.request.prompt.len(), ..Usage::default() };
            let writers = writers.into_iter().filter(|_| this.request.max_tokens > 0);
            let mut candidates = select_all(writers.map(|writer| this.clone().write(writer)));
            while let Some(event) = candidates.try_next().await? {
                let Event::Done(usage) = event else {
                    yield event;
                    continue;
                };
                total.output_tokens += usage.output_tokens;
                total.reasoning_tokens += usage.reasoning_tokens;
                // Later candidates find the first one's prompt in the cache.
                cached = Some(cached.unwrap_or(usize::MAX).min(usage.cached_tokens));
            }
            drop(ticket);
            yield Event::Done(Usage { cached_tokens: cached.unwrap_or_default(), ..total });
        })
    }

    fn prompt(&self, tokens: &[u32]) -> Prompt {
        Prompt { tokens: tokens.to_vec(), adapter: self.adapter.as_ref().map(Adapter::id) }
    }

    /// Returns the events that come before any token, and how many of the prompt's tokens were cached, if that is known.
    async fn scores(&self) -> Result<(Vec<Event>, Option<usize>), Error> {
        let GenerateRequest { prompt, score_from, logprobs, next_tokens, .. } = &self.request;
        let (first, mut events, mut cached) = (score_from.unwrap_or(prompt.len()).max(1), Vec::new(), None);
        if let Some(alternatives) = logprobs.filter(|_| first < prompt.len()) {
            let scores = self.model.score_prompt(self.prompt(prompt), alternatives).await?;
            events.extend(scores.into_iter().skip(first - 1).map(Event::PromptScore));
        } else {
            // Scoring a whole prompt bypasses the prefix cache, so the few tokens of an answer are scored one by one.
            for position in first..prompt.len() {
                let (found, reused) =
                    self.model.score_next(self.prompt(&prompt[..position]), vec![prompt[position]]).await?;
                events.push(Event::PromptScore(TokenScore { logprob: found[0], top: Vec::new() }));
                cached.get_or_insert(reused);
            }
        }
        if !next_tokens.is_empty() {
            let (found, reused) = self.model.score_next(self.prompt(prompt), next_tokens.clone()).await?;
            events.push(Event::NextTokens(found));
            cached.get_or_insert(reused);
        }
        Ok((events, cached))
    }

    /// Yields one candidate's tokens, and then its usage. The other engine knows nothing of thoughts, so it is asked
    /// again whenever it has stopped within one, or we have closed one for it.
    fn write(self: Arc<Self>, mut writer: CandidateWriter) -> Events {
        Box::pin(try_stream! {
            let (start, mut tokens, mut cached) = (self.request.prompt.len(), self.request.prompt.clone(), None);
            'candidate: loop {
                let before = tokens.len();
                if let Some(token) = writer.force(before - start) {
                    tokens.push(token);
                    let event = writer.write(before - start, token, self.score_last(&tokens).await?)?;
                    let is_last = event.ends_candidate();
                    yield event;
                    if is_last { break } else { continue }
                }
                let mut pieces = self.model.sample(self.prompt(&tokens), self.sampling(&mut writer, before - start));
                while let Some(piece) = pieces.next().await.transpose()? {
                    cached = cached.or(piece.cached_tokens.filter(|_| before == start));
                    for (token, score) in piece.tokens {
                        let event = writer.write(tokens.len() - start, token, score)?;
                        let is_last = event.ends_candidate();
                        tokens.push(token);
                        yield event;
                        if is_last {
                            break 'candidate;
                        }
                        if writer.forces(tokens.len() - start) {
                            continue 'candidate;
                        }
                    }
                }
                if tokens.len() == before {
                    Err(Error::Decoding("the engine ended a reply with no token".into()))?;
                }
            }
            let (output_tokens, reasoning_tokens) = (tokens.len() - start, writer.reasoning_tokens);
            yield Event::Done(Usage { output_tokens, reasoning_tokens, cached_tokens: cached.unwrap_or(0), prompt_tokens: 0 });
        })
    }

    fn sampling(&self, writer: &mut CandidateWriter, length: usize) -> Sampling {
        let (max_tokens, stopping_words) = match writer.is_thinking() {
            true => (writer.endings.max_tokens - length, Vec::new()),
            false => (writer.room_after(length), writer.endings.stopping_words.to_vec()),
        };
        Sampling {
            params: self.request.sampling.clone(),
            seed: writer.rng.next_u64(),
            max_tokens,
            stop_tokens: writer.endings.stop_tokens.clone(),
            stopping_words,
            logprobs: self.request.logprobs,
            response_format: self.request.response_format.clone(),
        }
    }

    async fn score_last(&self, tokens: &[u32]) -> Result<Option<TokenScore>, Error> {
        let Some(alternatives) = self.request.logprobs else { return Ok(None) };
        Ok(self.model.score_prompt(self.prompt(tokens), alternatives).await?.pop())
    }
}
