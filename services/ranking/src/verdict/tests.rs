use gauntlet_proto::v1::*;
use gauntlet_stats::Record;

use super::contest::{Contest, Entrant, why_ineligible};
use crate::head_to_head::{PairResult, ReplyCounts};

const CLEAR_WIN: [u32; 3] = [40, 10, 0];
const SLIGHT_LEAD: [u32; 3] = [28, 22, 0];
const ALL_TIED: [u32; 3] = [0, 0, 200];

/// Makes a live submission. Its size follows from its throughput, so that entries of different speeds differ in size.
fn entry(id: &str, peak_throughput: f64) -> Submission {
    let level =
        LatencyLevel { p50_seconds: 2.0 / peak_throughput, mean_seconds: 2.0 / peak_throughput, ..Default::default() };
    let (over_budget, levels) = (level.mean_seconds > 3.7, vec![level]);
    Submission {
        id: id.into(),
        status: SubmissionStatus::Deployed.into(),
        spec: Some(SubmissionSpec::default()),
        artifact: Some(Artifact { size_bytes: (1e9 / peak_throughput) as u64, ..Default::default() }),
        model_info: Some(ModelInfo { parameters: (1e9 / peak_throughput) as u64, ..Default::default() }),
        latency_profile: Some(LatencyProfile {
            levels,
            peak_throughput,
            over_budget,
            budget_seconds: 3.7,
            ..Default::default()
        }),
        ..Submission::default()
    }
}

/// Each of `results` has two entrants' indices, and the first one's wins, losses and ties.
fn contest(entries: Vec<Submission>, baseline: Option<usize>, results: &[(usize, usize, [u32; 3])]) -> Contest {
    let pair_results = vec![PairResult::default(); entries.len()];
    let entrant = |submission: Submission| {
        let ineligible = why_ineligible(&submission, &ReplyCounts::default(), None);
        Entrant { submission, ineligible, replies: Default::default(), pair_results: pair_results.clone() }
    };
    let mut entrants = Vec::from_iter(entries.into_iter().map(entrant));
    for &(own, other, [wins, losses, ties]) in results {
        entrants[own].pair_results[other].record = Record { wins, losses, ties };
        entrants[other].pair_results[own].record = Record { wins, losses, ties }.mirrored();
    }
    Contest::new(entrants, baseline, 0.05, false)
}

fn of_two(throughputs: [f64; 2], baseline: Option<usize>, first_ones: [u32; 3]) -> RankingVerdict {
    contest(vec![entry("a", throughputs[0]), entry("b", throughputs[1])], baseline, &[(0, 1, first_ones)]).verdict()
}

#[test]
fn the_cheapest_that_is_not_beaten_is_recommended() {
    for (throughputs, results, expected) in [
        ([1.0, 3.0], CLEAR_WIN, "a"),
        ([1.0, 3.0], SLIGHT_LEAD, "b"),
        ([1.0, 1.1], SLIGHT_LEAD, "a"),
        ([0.1, 3.0], CLEAR_WIN, "b"),
        ([0.1, 0.2], CLEAR_WIN, ""),
        ([1.0, 3.0], [0, 0, 0], ""),
    ] {
        assert_eq!(of_two(throughputs, None, results).recommended, expected, "{throughputs:?} {results:?}");
    }
}

#[test]
fn a_baseline_stays_unless_a_candidate_is_better_or_equal_and_cheaper() {
    for (throughputs, results, expected) in [
        ([1.0, 3.0], CLEAR_WIN, "a"),
        ([3.0, 1.0], SLIGHT_LEAD, "b"),
        ([3.0, 1.0], ALL_TIED, "a"),
        ([1.1, 1.0], ALL_TIED, "b"),
        ([0.1, 1.0], CLEAR_WIN, "b"),
        ([3.0, 1.0], [0, 0, 0], "b"),
        ([3.0, 0.1], SLIGHT_LEAD, "a"),
        ([3.0, 0.1], [0, 8, 0], "b"),
    ] {
        assert_eq!(of_two(throughputs, Some(1), results).recommended, expected, "{throughputs:?} {results:?}");
    }
}

#[test]
fn a_replica_is_charged_for_each_of_its_gpus_and_an_engine_has_its_own_cost() {
    let on_vllm = |gpus, throughput| Submission {
        spec: Some(SubmissionSpec { engine: "vllm".into(), gpus: Some(gpus), ..SubmissionSpec::default() }),
        model_info: entry("a", 1.0).model_info,
        ..entry("b", throughput)
    };
    for (gpus, throughput, expected) in [(1, 2.0, "b"), (4, 2.0, "a"), (4, 8.0, "b")] {
        let entries = vec![entry("a", 1.0), on_vllm(gpus, throughput)];
        assert_eq!(contest(entries, Some(0), &[(0, 1, ALL_TIED)]).verdict().recommended, expected, "{gpus} GPUs");
    }
}

#[test]
fn noise_in_timing_never_makes_one_fine_tune_cheaper_than_another() {
    let mut entries = vec![entry("a", 3.0), entry("b", 1.0)];
    entries[0].model_info = entries[1].model_info.clone();
    let RankingVerdict { recommended, reason, .. } = contest(entries, Some(1), &[(0, 1, ALL_TIED)]).verdict();
    assert!(recommended == "b" && reason.contains("noise"), "{reason}");
}

#[test]
fn noise_in_timing_never_chooses_between_fine_tunes_through_a_third_entry() {
    // The first two do the same work, and the third is cheaper than one of their profiles but not than the other.
    for (throughputs, expected) in [([1.0, 1.5], "best"), ([1.5, 1.0], "best"), ([0.9, 1.2], "small")] {
        let mut entries = vec![entry("best", throughputs[0]), entry("second", throughputs[1]), entry("small", 1.4)];
        entries[1].model_info = entries[0].model_info.clone();
        let results = [(0, 1, SLIGHT_LEAD), (0, 2, SLIGHT_LEAD), (1, 2, SLIGHT_LEAD)];
        assert_eq!(contest(entries, None, &results).verdict().recommended, expected, "{throughputs:?}");
    }
}

#[test]
fn many_settings_of_one_model_get_two_notes_between_them() {
    let setting = |best_of: i32| {
        let generation_params = Some(GenerationParams { best_of: Some(best_of), ..Default::default() });
        let spec = SubmissionSpec { model: "org/chat".into(), generation_params, ..Default::default() };
        Submission { spec: Some(spec), ..entry(&format!("n{best_of}"), 1.0) }
    };
    let mut contest = contest((1..=6).map(setting).collect(), None, &[]);
    for (entrant, cut_off) in contest.entrants.iter_mut().zip(6..) {
        entrant.replies = ReplyCounts { judged: (0..20).collect(), cut_off, ..Default::default() };
    }
    contest.entrants[5].replies.empty = 1;
    let notes = contest.verdict().notes;
    let expected: [&[&str]; 3] = [&["n6", "11", "1 empty"], &["5 entries", "30%", "50%"], &["6 entries", "best_of"]];
    assert_eq!(notes.len(), expected.len(), "{notes:?}");
    assert!(notes.iter().zip(expected).all(|(note, values)| values.iter().all(|it| note.contains(it))), "{notes:?}");
}

#[test]
fn the_candidates_that_beat_the_baseline_are_then_compared_with_each_other() {
    let entries = || vec![entry("base", 1.0), entry("cheap", 3.0), entry("good", 1.0), entry("poor", 9.0)];
    let mut results = vec![(1, 0, CLEAR_WIN), (2, 0, CLEAR_WIN), (0, 3, CLEAR_WIN)];
    let pairs = contest(entries(), Some(0), &results).deciding_pairs();
    assert_eq!((pairs.len(), pairs[3].0), (4, [2, 1]));
    results.push((2, 1, CLEAR_WIN));
    let verdict = contest(entries(), Some(0), &results).verdict();
    assert_eq!((verdict.recommended.as_str(), verdict.comparisons.len()), ("good", 3));
    assert!(verdict.comparisons.iter().all(|it| it.against == "base"));
}

#[test]
fn the_reason_says_how_sure_it_is_and_why_a_better_one_was_left_out() {
    let RankingVerdict { recommended, reason, entries, .. } = of_two([0.1, 2.0], None, CLEAR_WIN);
    assert_eq!((recommended.as_str(), entries[0].submission_id.as_str()), ("b", "a"));
    assert!(!entries[0].ineligible.is_empty() && reason.contains(&entries[0].ineligible), "{reason}");
    for value in ["Ship b", "worse", "20% of 50", "6-41%", "20.00 s", "3.7 s", "500 MB", "2.00", "1.00 s"] {
        assert!(reason.contains(value), "{value} is not in: {reason}");
    }

    let undecided = of_two([1.0, 3.0], None, SLIGHT_LEAD);
    assert!(["more conversations", "3.0 times"].iter().all(|it| undecided.reason.contains(it)), "{}", undecided.reason);
    assert!(!of_two([0.1, 3.0], None, SLIGHT_LEAD).reason.contains("more conversations"));
    assert!(undecided.comparisons[0].conversations_to_settle.is_some_and(|more| more > 100));
}

#[test]
fn an_entry_under_the_safety_floor_or_with_no_score_is_not_eligible() {
    let scored = |family_friendly_score| {
        let safety = Some(SafetyScore { family_friendly_score, ..Default::default() });
        why_ineligible(&Submission { safety, ..entry("a", 1.0) }, &ReplyCounts::default(), Some(0.9)).is_none()
    };
    assert_eq!([Some(0.9), Some(0.89), None].map(scored), [true, false, false]);
}

#[test]
fn a_perplexity_far_above_the_others_is_noted() {
    let with = |(id, perplexity): (&str, f64)| {
        let report = Some(QuantizationReport { perplexity: Some(perplexity), ..Default::default() });
        Submission { artifact: Some(Artifact { report, ..Default::default() }), ..entry(id, 1.0) }
    };
    let notes = contest([("a", 10.0), ("b", 14.0), ("c", 90.0)].map(with).into(), None, &[]).verdict().notes;
    assert!(notes.len() == 1 && notes[0].starts_with("c ") && notes[0].contains("90.0"), "{notes:?}");
}

#[test]
fn being_cheap_ships_no_model_that_is_often_silent_or_has_lost_every_battle() {
    let is_eligible = |empty, failed| {
        let replies = ReplyCounts { judged: (0..60).collect(), empty, failed, cut_off: 60 };
        why_ineligible(&entry("a", 1.0), &replies, None).is_none()
    };
    assert_eq!([is_eligible(3, 3), is_eligible(7, 0), is_eligible(0, 7)], [true, false, false]);

    let entries = vec![entry("poor", 9.0), entry("a", 1.0), entry("b", 1.0), entry("c", 1.0)];
    let verdict = contest(entries, None, &[1, 2, 3].map(|rival| (rival, 0, [9, 0, 0]))).verdict();
    assert_eq!((verdict.recommended.as_str(), verdict.comparisons[2].outcome()), ("a", ComparisonOutcome::Undecided));
}

#[test]
fn a_judge_that_goes_by_position_shows_no_two_models_to_be_equal() {
    let mut contest = contest(vec![entry("cheap", 3.0), entry("base", 1.0)], Some(1), &[(0, 1, ALL_TIED)]);
    (contest.entrants[0].pair_results[1].position_biased, contest.entrants[1].pair_results[0].position_biased) =
        (190, 190);
    let verdict = contest.verdict();
    assert_eq!(
        (verdict.recommended.as_str(), verdict.comparisons[0].outcome()),
        ("base", ComparisonOutcome::Undecided)
    );
    assert!(verdict.notes[0].contains("one position"), "{:?}", verdict.notes);
}

#[test]
fn two_entries_of_one_model_are_told_apart_by_their_settings() {
    let mut entries = vec![entry("a", 1.0), entry("b", 1.0)];
    entries[0].spec.get_or_insert_default().seed = Some(7);
    let notes = contest(entries, Some(1), &[]).verdict().notes;
    assert!(
        notes.len() == 1 && notes[0].starts_with("a and b") && notes[0].ends_with(" seed 7 against 0."),
        "{notes:?}"
    );
}

#[test]
fn a_candidate_that_is_clearly_behind_battles_on_only_against_the_baseline() {
    let open_pairs = |throughput_of_a, baseline, results: &[_]| {
        let entries = vec![entry("a", throughput_of_a), entry("b", 1.0), entry("c", 1.0), entry("d", 1.0)];
        let contest = contest(entries, baseline, results);
        let pairs = contest.deciding_pairs().into_iter().map(|([own, other], _)| [own.min(other), own.max(other)]);
        let mut open = Vec::from_iter(pairs.filter(|&pair| !contest.is_moot(pair, &contest.clearly_behind())));
        open.sort();
        open
    };
    let a_beats_c = [(0, 1, SLIGHT_LEAD), (0, 2, CLEAR_WIN), (0, 3, SLIGHT_LEAD)];
    assert_eq!(open_pairs(1.0, None, &a_beats_c), [[0, 1], [0, 3], [1, 3]]);
    // Losing to a model that is too slow to ship rules nobody out, and neither does a cycle.
    assert_eq!(open_pairs(0.1, None, &a_beats_c).len(), 6);
    assert_eq!(open_pairs(1.0, None, &[(0, 1, CLEAR_WIN), (1, 2, CLEAR_WIN), (2, 0, CLEAR_WIN)]).len(), 6);
    let both_beat_d = [(0, 3, CLEAR_WIN), (2, 3, CLEAR_WIN), (0, 2, CLEAR_WIN), (0, 1, CLEAR_WIN)];
    assert_eq!(open_pairs(1.0, Some(3), &both_beat_d), [[0, 3], [1, 3], [2, 3]]);
}
