//! A classifier's latest outputs, so that a passage that comes again is not computed again. Settings of one model often
//! give the same reply, and so do a chat's candidates at a low temperature.

use std::collections::{HashMap, HashSet};

use gauntlet_text::Passage;
use hashlink::LruCache;

use super::ClassifierOutput;

const CAPACITY: usize = 4096;

pub struct RecentOutputs(LruCache<blake3::Hash, Vec<f32>>);

impl Default for RecentOutputs {
    fn default() -> Self {
        Self(LruCache::new(CAPACITY))
    }
}

impl RecentOutputs {
    /// Returns each passage's output. `compute` gets each new passage once. If it gives outputs for only the first few,
    /// the result ends before the first passage that has none.
    pub fn get_or_compute<E>(
        &mut self,
        passages: Vec<Passage>,
        compute: impl FnOnce(&[Passage]) -> Result<Vec<ClassifierOutput>, E>,
    ) -> Result<Vec<ClassifierOutput>, E> {
        let asked = Vec::from_iter(passages.iter().map(|it| (digest(&it.tokens, &it.segments), it.tokens.len())));
        // Known outputs are copied first, since a long request's new ones could evict them.
        let mut known =
            HashMap::<_, _>::from_iter(asked.iter().filter_map(|(key, _)| Some((*key, self.0.get(key)?.clone()))));
        let mut seen = HashSet::new();
        let is_new = |(key, _): &(blake3::Hash, _)| !known.contains_key(key) && seen.insert(*key);
        let (keys, new): (Vec<_>, Vec<_>) = asked.iter().map(|(key, _)| *key).zip(passages).filter(is_new).unzip();

        let mut cached_when_computed = HashMap::new();
        for (key, ClassifierOutput { logits, cached_tokens }) in keys.into_iter().zip(compute(&new)?) {
            self.0.insert(key, logits.clone());
            known.insert(key, logits);
            cached_when_computed.insert(key, cached_tokens);
        }
        let output = |(key, tokens): &(blake3::Hash, usize)| {
            let cached_tokens = cached_when_computed.remove(key).unwrap_or(*tokens);
            Some(ClassifierOutput { logits: known.get(key)?.clone(), cached_tokens })
        };
        Ok(asked.iter().map_while(output).collect())
    }
}

/// Identifies tokens and their segments, without keeping a user's text.
pub fn digest(tokens: &[u32], segments: &[u32]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&tokens.len().to_le_bytes()).update(bytemuck::cast_slice(tokens));
    hasher.update(bytemuck::cast_slice(segments)).finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Scores each passage as its first token plus its first segment. Returns the scores, the cached tokens, and how
    /// many passages were computed.
    fn ask(recent: &mut RecentOutputs, firsts: &[(u32, u32)]) -> (Vec<f32>, Vec<usize>, usize) {
        let passage = |&(token, segment): &(u32, u32)| Passage { tokens: vec![token, 0], segments: vec![segment, 0] };
        let mut computed = 0;
        let compute = |new: &[Passage]| {
            computed = new.len();
            let logits = new.iter().map(|it| vec![(it.tokens[0] + it.segments[0]) as f32]);
            Ok::<_, ()>(logits.map(|logits| ClassifierOutput { logits, cached_tokens: 1 }).collect())
        };
        let outputs = recent.get_or_compute(firsts.iter().map(passage).collect(), compute).unwrap();
        let (scores, cached) = outputs.into_iter().map(|it| (it.logits[0], it.cached_tokens)).unzip();
        (scores, cached, computed)
    }

    #[test]
    fn a_passage_is_computed_once_within_a_request_and_across_requests() {
        let recent = &mut RecentOutputs::default();
        assert_eq!(ask(recent, &[(5, 0), (7, 0), (5, 0)]), (vec![5.0, 7.0, 5.0], vec![1, 1, 2], 2));
        assert_eq!(ask(recent, &[(7, 0), (7, 1)]), (vec![7.0, 8.0], vec![2, 1], 1));
    }

    #[test]
    fn a_request_that_is_larger_than_the_capacity_loses_no_output() {
        let recent = &mut RecentOutputs::default();
        let all = Vec::from_iter((0..2 * CAPACITY as u32).map(|token| (token, 0)));
        ask(recent, &all[..1]);
        let (scores, _, computed) = ask(recent, &all);
        assert_eq!((scores, computed), (all.iter().map(|it| it.0 as f32).collect(), all.len() - 1));
        assert_eq!(ask(recent, &all[..1]).2, 1);
    }
}
