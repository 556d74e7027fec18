//! Submissions that differ so little that one can use another's work. Nothing here does any I/O.

use gauntlet_proto::v1::{Answer, Artifact, ChatResponse, GenerationParams, LatencyProfile, Submission};
use gauntlet_requests::engine::EngineKind;

/// A profile whose replies filled less than this share of their limit depends on how terse its model and sampling are.
const LEAST_SHARE_OF_OUTPUT: f64 = 0.5;
/// Sampling moves latency, through the length of replies and how often speculation pays. So a profile that is within this
/// factor of the budget cannot say which side of it another submission is on.
const NEAR_THE_BUDGET: f64 = 1.5;

/// Names the pool of replicas that can serve a submission: one for each chat model, reward model and way of running them.
pub fn pool(submission: &Submission) -> Option<String> {
    let (model, reward) = (submission.artifact.as_ref()?, submission.reward_artifact.as_ref()?);
    let (spec, models) = (submission.spec.as_ref()?, format!("{:.16}-{:.16}", model.content(), reward.content()));
    Some(match (EngineKind::of(spec), spec.gpus.unwrap_or(1), model.served_keys().1) {
        (EngineKind::Native, ..) => models,
        (engine, gpus, None) => format!("{models}-{engine}-{gpus}"),
        (engine, gpus, Some(_)) => format!("{models}-{engine}-{gpus}-adapters"),
    })
}

/// Returns a sibling's latency profile, if one of `live` does the same work on the same hardware, and was measured
/// undisturbed.
pub fn profile_for(own: &Submission, live: &[Submission]) -> Option<LatencyProfile> {
    let shape = |it: &Submission| {
        let spec = it.spec.as_ref()?;
        let params = GenerationParams {
            temperature: None,
            top_p: None,
            top_k: None,
            min_p: None,
            presence_penalty: None,
            frequency_penalty: None,
            repetition_penalty: None,
            ..spec.generation_params.clone()?
        };
        let adapter = it.artifact.as_ref()?.adapter_bytes;
        Some((pool(it)?, adapter, params, spec.formatter.clone(), spec.latency_budget_seconds))
    };
    let wanted = shape(own)?;
    let most_tokens = f64::from(wanted.2.best_of()) * f64::from(wanted.2.max_output_tokens());
    live.iter().filter(|other| other.id != own.id && shape(other).as_ref() == Some(&wanted)).find_map(|other| {
        let profile = other.latency_profile.as_ref().filter(|it| it.measured_on.is_empty() && !it.under_contention)?;
        let alone = profile.levels.first()?;
        let is_full = alone.output_tokens >= LEAST_SHARE_OF_OUTPUT * most_tokens;
        let is_near = (1.0 / NEAR_THE_BUDGET..NEAR_THE_BUDGET).contains(&(alone.mean_seconds / profile.budget_seconds));
        (is_full && !is_near && profile.hardware == own.hardware)
            .then(|| LatencyProfile { measured_on: other.id.clone(), ..profile.clone() })
    })
}

/// Returns the one of `live` with the most candidates, among those that differ from `own` only by having more. One that
/// is over its latency budget is passed over, since it is costly to ask and will not be recommended.
pub fn larger_best_of<'a>(own: &Submission, live: &'a [Submission]) -> Option<&'a Submission> {
    let rest = |it: &Submission| {
        let (spec, adapter) = (it.spec.as_ref()?, it.artifact.as_ref().map(Artifact::served_keys)?.1.map(String::from));
        let params = GenerationParams { best_of: None, ..spec.generation_params.clone()? };
        Some((pool(it)?, adapter, params, spec.formatter.clone(), spec.seed()))
    };
    let wanted = rest(own)?;
    let is_affordable = |it: &Submission| it.latency_profile.as_ref().is_some_and(|profile| !profile.over_budget);
    let larger = live.iter().filter(|other| best_of(other) > best_of(own) && is_affordable(other));
    larger.filter(|other| rest(other).as_ref() == Some(&wanted)).max_by_key(|other| best_of(other))
}

/// Returns the reply that `own` would give, from a larger sibling's answer. A candidate's random numbers depend only on
/// the seed and its index, so the first ones are the same for any best-of-N.
pub fn first_candidates(own: &Submission, larger: &Answer) -> Option<ChatResponse> {
    // The room for thoughts may depend on the number of candidates.
    larger.usage.filter(|usage| usage.reasoning_tokens == 0)?;
    let candidates = larger.candidates.get(..best_of(own))?.to_vec();
    // A tie goes to the earlier candidate, as on a replica.
    let reply = candidates.iter().min_by(|a, b| b.reward().total_cmp(&a.reward()))?.text.clone();
    Some(ChatResponse { reply, model_input: larger.model_input.clone(), candidates, ..ChatResponse::default() })
}

fn best_of(submission: &Submission) -> usize {
    let params = submission.spec.as_ref().and_then(|spec| spec.generation_params.as_ref());
    params.map_or(0, |params| params.best_of().unsigned_abs() as usize)
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::{Formatter, Hardware, LatencyLevel, SubmissionSpec};

    use super::*;

    type Change = fn(&mut Submission);

    fn measured(id: &str, best_of: i32, change: Change) -> Submission {
        let params = GenerationParams { best_of: Some(best_of), max_output_tokens: Some(10), ..Default::default() };
        let artifact = Some(Artifact { key: id.into(), digest: "same".into(), ..Artifact::default() });
        let levels = vec![LatencyLevel { output_tokens: 9.0 * f64::from(best_of), ..LatencyLevel::default() }];
        let mut submission = Submission {
            id: id.into(),
            spec: Some(SubmissionSpec { generation_params: Some(params), ..SubmissionSpec::default() }),
            reward_artifact: artifact.clone(),
            artifact,
            latency_profile: Some(LatencyProfile { levels, budget_seconds: 3.7, ..LatencyProfile::default() }),
            ..Submission::default()
        };
        change(&mut submission);
        submission
    }

    fn spec(submission: &mut Submission) -> &mut SubmissionSpec {
        submission.spec.get_or_insert_default()
    }

    fn params(submission: &mut Submission) -> &mut GenerationParams {
        spec(submission).generation_params.get_or_insert_default()
    }

    fn profile(submission: &mut Submission) -> &mut LatencyProfile {
        submission.latency_profile.get_or_insert_default()
    }

    #[test]
    fn work_is_shared_only_where_the_difference_cannot_change_it() {
        // Each row says whether the profile is shared, and whether the candidates are.
        let cases: [(Change, [bool; 2]); 14] = [
            (|_| {}, [true, true]),
            (|it| params(it).temperature = Some(0.3), [true, false]),
            (|it| spec(it).seed = Some(1), [true, false]),
            (|it| it.artifact.get_or_insert_default().base_key = "base".into(), [true, false]),
            (|it| profile(it).over_budget = true, [true, false]),
            (|it| profile(it).levels[0].mean_seconds = 3.0, [false, true]),
            (|it| profile(it).under_contention = true, [false, true]),
            (|it| profile(it).levels[0].output_tokens = 30.0, [false, true]),
            (|it| profile(it).hardware = Some(Hardware::default()), [false, true]),
            (|it| params(it).max_input_tokens = Some(99), [false, false]),
            (|it| spec(it).engine = "vllm".into(), [false, false]),
            (|it| spec(it).formatter = Some(Formatter::default()), [false, false]),
            (|it| it.artifact.get_or_insert_default().digest = "other".into(), [false, false]),
            (|it| it.reward_artifact.get_or_insert_default().digest = "other".into(), [false, false]),
        ];
        for (index, (change, expected)) in cases.into_iter().enumerate() {
            let live = [measured("other", 8, change)];
            let shares_profile = profile_for(&measured("own", 8, |_| {}), &live).is_some();
            let shares_candidates = larger_best_of(&measured("own", 4, |_| {}), &live).is_some();
            assert_eq!([shares_profile, shares_candidates], expected, "case {index}");
        }
        let (small, large) = (measured("small", 4, |_| {}), measured("large", 8, |_| {}));
        assert!(profile_for(&small, std::slice::from_ref(&large)).is_none());
        assert!(larger_best_of(&large.clone(), &[small, large]).is_none());
    }
}
