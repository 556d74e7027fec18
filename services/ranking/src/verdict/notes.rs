//! What else the reader of a verdict should know.

use std::collections::{BTreeMap, BTreeSet};

use gauntlet_proto::json;
use gauntlet_proto::v1::{JudgeCheck, Submission, SubmissionSpec};
use gauntlet_requests::engine::EngineKind;
use serde_json::Value;

use super::contest::{Contest, Entrant};
use crate::description::is_picked_by;

/// Tokenizers differ, so a smaller gap in perplexity says little.
const FAR_PERPLEXITY: f64 = 2.0;
/// Past this share of replies, the token limit may be what is being judged.
const OFTEN_CUT_OFF: f64 = 0.5;
const MOST_PAIRS_NOTED: usize = 5;
/// If more entrants than this have replies that were cut off, one note covers them all.
const MOST_CUT_OFF_NOTED: usize = 3;

pub fn of_the_entrants(contest: &Contest) -> Vec<String> {
    let entrants = Vec::from_iter(contest.order().into_iter().map(|index| &contest.entrants[index]));
    let mut notes = of_odd_replies(&entrants);
    let identical = contest.shown_pairs().into_iter().filter_map(|[own, other]| {
        let (result, ids) =
            (contest.entrants[own].pair_results[other], [own, other].map(|it| contest.entrants[it].id()));
        let (count, all) = (result.identical, result.record.battles());
        (count > 0)
            .then(|| format!("{} and {} gave identical replies to {count} of {all} conversations.", ids[0], ids[1]))
    });
    notes.extend(identical.take(MOST_PAIRS_NOTED));
    if notes.is_empty() && entrants.iter().any(|entrant| !entrant.replies.judged.is_clear()) {
        notes.push("No reply was identical, cut off at the token limit, empty or failed.".into());
    }
    if contest.shown_pairs().into_iter().any(|pair| contest.is_judged_by_position(pair)) {
        notes.push("In most battles of a pair, the judge picked whichever reply stood in one position. It cannot tell these models apart, and cannot show that they are equal.".into());
    }
    notes.extend(of_settings(&entrants));
    notes.extend(entrants.iter().filter_map(|entrant| odd_perplexity(entrant, &entrants)));
    let is_contended = |it: &Submission| it.latency_profile.as_ref().is_some_and(|profile| profile.under_contention);
    notes.extend(
        named(contest, is_contended)
            .map(|ids| format!("Other work shared the machine while timing {ids}, so the cost may be lower.")),
    );
    notes
}

pub fn of_the_judge(contest: &Contest, model: &str, check: Option<&JudgeCheck>) -> Vec<String> {
    let trust = match check {
        Some(check) if check.validated => None,
        Some(check) => Some(format!(
            "The judge is not validated: it agrees with {:.0}% of people's choices, and \"longer wins\" with {:.0}%.",
            100.0 * check.agreement,
            100.0 * check.longer_wins
        )),
        None => Some("The judge has not been checked against people's choices: use `gauntlet judge-check`.".into()),
    };
    let own = named(contest, |submission| is_picked_by(submission, model));
    trust
        .into_iter()
        .chain(own.map(|ids| format!("The judge itself picked the replies of {ids}, and so favours them.")))
        .collect()
}

fn named(contest: &Contest, holds: impl Fn(&Submission) -> bool) -> Option<String> {
    let ids = Vec::from_iter(contest.entrants.iter().filter(|entrant| holds(&entrant.submission)).map(Entrant::id));
    (!ids.is_empty()).then(|| ids.join(", "))
}

/// Says how the submissions of each model differ. Their ids look alike, and they may differ in more than was intended.
fn of_settings(entrants: &[&Entrant]) -> Vec<String> {
    let mut by_model = BTreeMap::<_, Vec<_>>::new();
    for (id, spec) in entrants.iter().filter_map(|it| Some((it.id(), it.submission.spec.as_ref()?))) {
        by_model.entry(&spec.model).or_default().push((id, settings(spec)));
    }
    let note = |(model, entries): (_, Vec<(&str, Value)>)| {
        let names = BTreeSet::from_iter(entries.iter().filter_map(|(_, it)| it.as_object()).flat_map(|it| it.keys()));
        let differs = |name: &&str| entries.iter().any(|(_, it)| it[name] != entries[0].1[name]);
        let differing = Vec::from_iter(names.into_iter().map(String::as_str).filter(differs));
        (!differing.is_empty()).then(|| match &entries[..] {
            [(id, own), (other, theirs)] => {
                let values = differing.iter().map(|name| format!("{name} {} against {}", own[name], theirs[name]));
                format!("{id} and {other} are one model, with {}.", Vec::from_iter(values).join(", "))
            }
            all => format!("{} entries are {model}, and differ in {}.", all.len(), differing.join(", ")),
        })
    };
    by_model.into_iter().filter_map(note).collect()
}

fn settings(spec: &SubmissionSpec) -> Value {
    let mut params = spec.generation_params.clone().unwrap_or_default();
    params.repetition_penalty.get_or_insert(1.0);
    let mut settings = json::to_value(&params);
    settings["engine"] = EngineKind::of(spec).to_string().into();
    settings["gpus"] = spec.gpus.unwrap_or(1).into();
    settings["reward_model"] = spec.reward_model.as_str().into();
    settings["quantization"] = spec.quantization.as_str().into();
    settings["seed"] = spec.seed().into();
    settings
}

fn of_odd_replies(entrants: &[&Entrant]) -> Vec<String> {
    let is_only_cut_off = |it: &&&Entrant| it.replies.cut_off > 0 && it.replies.empty + it.replies.failed == 0;
    let shares = Vec::from_iter(entrants.iter().filter(is_only_cut_off).map(|it| share_cut_off(it)));
    let is_summed_up = shares.len() > MOST_CUT_OFF_NOTED;
    let summary = is_summed_up.then(|| {
        let (least, most) = shares.iter().fold((1.0, 0.0), |(least, most), it| (it.min(least), it.max(most)));
        let (count, advice, [least, most]) = (shares.len(), advice(most), [least, most].map(|share| 100.0 * share));
        format!("{count} entries had {least:.0}% to {most:.0}% of their replies cut off at the token limit.{advice}")
    });
    let singled_out = entrants.iter().filter(|it| !(is_summed_up && is_only_cut_off(it)));
    singled_out.filter_map(|entrant| odd_replies(entrant)).chain(summary).collect()
}

fn odd_replies(entrant @ Entrant { replies, .. }: &Entrant) -> Option<String> {
    let kinds = [(replies.cut_off, "cut off at the token limit"), (replies.empty, "empty"), (replies.failed, "failed")];
    let counts =
        Vec::from_iter(kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}")));
    let (all, advice) = (replies.judged.count_ones(..), advice(share_cut_off(entrant)));
    (!counts.is_empty()).then(|| format!("Of the {all} replies of {}: {}.{advice}", entrant.id(), counts.join(", ")))
}

fn share_cut_off(Entrant { replies, .. }: &Entrant) -> f64 {
    f64::from(replies.cut_off) / replies.judged.count_ones(..).max(1) as f64
}

fn advice(share_cut_off: f64) -> &'static str {
    if share_cut_off > OFTEN_CUT_OFF { " Consider a higher --max-output-tokens." } else { "" }
}

fn odd_perplexity(entrant: &Entrant, all: &[&Entrant]) -> Option<String> {
    let perplexity = |it: &Entrant| it.submission.artifact.as_ref()?.report.as_ref()?.perplexity;
    let mut others =
        Vec::from_iter(all.iter().filter(|other| other.id() != entrant.id()).filter_map(|it| perplexity(it)));
    others.sort_by(f64::total_cmp);
    let (own, usual) = (perplexity(entrant)?, *others.get(others.len().checked_sub(1)? / 2)?);
    // Some families are trained only on replies, so even a sound model of theirs predicts the user's turns badly.
    let family = |it: &Entrant| it.submission.model_info.as_ref().map(|info| info.architecture.clone());
    let has_relative = all.iter().any(|other| other.id() != entrant.id() && family(other) == family(entrant));
    let cause = if has_relative { "" } else { "that may come only from its being of another family, or " };
    (own > FAR_PERPLEXITY * usual).then(|| {
        format!(
            "{} has a perplexity of {own:.1}, far above the others' {usual:.1}: {cause}its weights may be damaged, or it may be no chat model.",
            entrant.id()
        )
    })
}
