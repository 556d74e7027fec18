//! What else the reader of a verdict should know.

use gauntlet_proto::json;
use gauntlet_proto::v1::{JudgeCheck, Submission};

use super::contest::{Contest, Entrant};
use crate::description::is_picked_by;

/// Tokenizers differ, so a smaller gap in perplexity says little.
const FAR_PERPLEXITY: f64 = 2.0;
/// Past this share of replies, the token limit may be what is being judged.
const OFTEN_CUT_OFF: f64 = 0.5;
const MOST_PAIRS_NOTED: usize = 5;

pub fn of_the_entrants(contest: &Contest) -> Vec<String> {
    let entrants = Vec::from_iter(contest.order().into_iter().map(|index| &contest.entrants[index]));
    let mut notes = Vec::from_iter(entrants.iter().filter_map(|entrant| odd_replies(entrant)));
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
    let settings = contest
        .shown_pairs()
        .into_iter()
        .filter_map(|pair| settings_apart(pair.map(|it| &contest.entrants[it].submission)));
    notes.extend(settings.take(MOST_PAIRS_NOTED));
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

/// Lists the settings in which two submissions of one model differ. Their ids look alike, and they may differ in more
/// than was intended.
fn settings_apart(pair: [&Submission; 2]) -> Option<String> {
    let specs = [pair[0].spec.as_ref()?, pair[1].spec.as_ref()?];
    let [own, theirs] = specs.map(|spec| {
        let mut params = spec.generation_params.clone().unwrap_or_default();
        params.repetition_penalty.get_or_insert(1.0);
        let mut settings = json::to_value(&params);
        (settings["reward_model"], settings["quantization"]) =
            (spec.reward_model.as_str().into(), spec.quantization.as_str().into());
        settings["seed"] = spec.seed().into();
        settings
    });
    let differing = own.as_object()?.iter().filter(|(name, value)| theirs[name] != **value);
    let differences = Vec::from_iter(differing.map(|(name, value)| format!("{name} {value} against {}", theirs[name])));
    (specs[0].model == specs[1].model && !differences.is_empty())
        .then(|| format!("{} and {} are one model, with {}.", pair[0].id, pair[1].id, differences.join(", ")))
}

fn odd_replies(entrant @ Entrant { replies, .. }: &Entrant) -> Option<String> {
    let kinds = [(replies.cut_off, "cut off at the token limit"), (replies.empty, "empty"), (replies.failed, "failed")];
    let counts =
        Vec::from_iter(kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}")));
    let all = replies.judged.count_ones(..);
    let advice = if f64::from(replies.cut_off) > OFTEN_CUT_OFF * all as f64 {
        " Consider a higher --max-output-tokens."
    } else {
        ""
    };
    (!counts.is_empty()).then(|| format!("Of the {all} replies of {}: {}.{advice}", entrant.id(), counts.join(", ")))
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
