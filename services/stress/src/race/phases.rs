//! The four phases of a race.
//!
//! 1. Each engine rehearses alone, and the baseline checks its answers. A wrong entry is out before it is timed.
//! 2. Each entry has a duel with the baseline.
//! 3. The baseline checks a sample of what was written in those duels.
//! 4. Each entry that gained has a duel with the leader.

use std::sync::Arc;

use gauntlet_proto::v1::{Challenge, Progress, Race, RaceResult, Thresholds};
use gauntlet_spine::streams::Reporter;
use gauntlet_stats::race::{Score, SpeedTest};

use super::client::{JsonResponse, Reply};
use super::duel::{CHALLENGER, Duel, Forfeit, REFERENCE, WARM_UPS, duel, run_alone};
use super::engine::{Engine, Failure, Started};
use super::inputs::{RaceInputs, Turn};
use super::likelihood::{Likelihood, Likelihoods};
use super::probes;
use super::rules::{self, Misses};
use crate::machine::QUIET_SHARE;

/// Fewer would now and then let a small model pass at 4 bits.
const GREEDY_REPLIES: usize = 40;
/// Later tokens say little, since a greedy reply soon repeats itself.
const GREEDY_TOKENS: usize = 32;
/// How many of an engine's timed replies the baseline scores.
const SAMPLED_REPLIES: usize = 16;

pub struct Entrant {
    engine: Engine,
    memory_bytes: u64,
    result: RaceResult,
}

impl Entrant {
    pub fn new(entry_id: String, engine: Engine) -> Self {
        Self { engine, memory_bytes: 0, result: RaceResult { entry_id, ..RaceResult::default() } }
    }

    fn is_in(&self) -> bool {
        self.result.disqualified.is_empty()
    }

    /// Disqualifies the entry for a failure of its own, and passes on the platform's.
    fn charge(&mut self, failure: Failure) -> Result<(), Failure> {
        let Failure::Engine(cause) = failure else { return Err(failure) };
        self.result.disqualified = cause;
        Ok(())
    }

    fn record(&mut self, misses: Option<Misses>) {
        (self.result.miss_share, self.result.max_miss_share) = misses.map(|it| (it.share, it.limit)).unzip();
        self.result.disqualified = misses.and_then(Misses::breach).unwrap_or_default();
    }
}

struct Rehearsal {
    answers: Vec<JsonResponse>,
    greedy: Vec<Reply>,
}

async fn rehearse(engine: &mut Started, greedy_turns: &[Turn]) -> Result<Rehearsal, Failure> {
    let client = engine.client.clone();
    let (answers, mut greedy) = (engine.during(probes::ask(&client, &client.inputs.spec.probes)).await?, Vec::new());
    for turn in greedy_turns {
        greedy.extend(engine.during(client.complete(turn)).await?);
    }
    greedy.truncate(GREEDY_REPLIES);
    Ok(Rehearsal { answers, greedy })
}

/// In this type's results, `Failure::Engine` is the baseline's failure.
pub struct Phases<'a> {
    inputs: Arc<RaceInputs>,
    thresholds: Thresholds,
    baseline: Engine,
    baseline_bytes: u64,
    /// The leader comes first, if there is one, and then the others in the order of their commits.
    entrants: Vec<Entrant>,
    likelihoods: Likelihoods,
    race: Race,
    reporter: &'a Reporter,
}

impl<'a> Phases<'a> {
    pub fn new(baseline: Engine, entrants: Vec<Entrant>, reporter: &'a Reporter) -> Self {
        let (inputs, likelihoods, race) = (baseline.inputs.clone(), Likelihoods::default(), Race::default());
        let thresholds = inputs.spec.thresholds.unwrap_or_default();
        Self { inputs, thresholds, baseline, baseline_bytes: 0, entrants, likelihoods, race, reporter }
    }

    /// With `expects_quiet`, other work on the machine excuses an entry that breaks a ceiling, and voids the race.
    pub async fn run(mut self, leader_id: &str, expects_quiet: bool) -> Result<Race, Failure> {
        self.rehearse_all().await?;
        if self.race.void.is_empty() && self.entrants.iter().any(Entrant::is_in) {
            let duels = self.race_the_baseline().await?;
            self.check_what_was_written(duels, expects_quiet).await?;
        }
        if self.race.void.is_empty() {
            self.race.leader_id = Some(self.contest_the_lead(leader_id).await?);
        }
        Ok(Race { results: self.entrants.into_iter().map(|entrant| entrant.result).collect(), ..self.race })
    }

    fn say(&self, activity: &str) {
        self.reporter.report(Progress::items(activity, 0, 0));
    }

    async fn score(&mut self, baseline: &mut Started, replies: &[Reply]) -> Result<Vec<Likelihood>, Failure> {
        let client = baseline.client.clone();
        baseline.during(self.likelihoods.of(&client, replies)).await
    }

    /// Picks the places of the replies to score, so that an engine cannot know which will be.
    fn sample(&self, replies: usize) -> Vec<usize> {
        self.inputs
            .at_random(|random| rand::seq::index::sample(random, replies, SAMPLED_REPLIES.min(replies)))
            .into_vec()
    }

    /// The baseline goes last. If it cannot run either, an entry's failure was the machine's fault.
    async fn rehearse_all(&mut self) -> Result<(), Failure> {
        let greedy = |turn: Turn| Turn {
            max_tokens: turn.max_tokens.min(GREEDY_TOKENS),
            temperature: 0.0,
            candidates: 1,
            ..turn
        };
        let turns = self.inputs.draw(GREEDY_REPLIES.div_ceil(self.inputs.workload.requests_at_once()))?;
        let (turns, mut rehearsals) = (Vec::from_iter(turns.into_iter().map(greedy)), Vec::new());
        for index in 0..self.entrants.len() {
            self.say(&format!("rehearsing {}", self.entrants[index].result.entry_id));
            let entrant = &mut self.entrants[index];
            let rehearsal = async {
                let mut engine = entrant.engine.start().await?;
                rehearsals.push((index, rehearse(&mut engine, &turns).await?));
                entrant.memory_bytes = engine.sandbox.usage().memory_bytes;
                engine.stop().await;
                Ok(())
            };
            rehearsal.await.or_else(|failure| entrant.charge(failure))?;
        }

        self.say("rehearsing the baseline");
        let mut baseline = self.baseline.start().await?;
        let expected = rehearse(&mut baseline, &turns).await?;
        probes::check_pointers(&self.inputs.spec.probes, &expected.answers)?;
        let figures = self.measure_baseline(&mut baseline).await?;
        self.say("checking the rehearsals");
        let own = self.score(&mut baseline, &expected.greedy).await?;
        let misses = Misses::new(&own, &own, &self.thresholds);
        self.race.void = rules::broken_by_baseline(&figures, misses, &self.inputs.spec).unwrap_or_default();
        self.race.baseline = Some(RaceResult { miss_share: misses.map(|it| it.share), ..figures });
        for (index, Rehearsal { answers, greedy }) in rehearsals {
            match probes::compare(&self.inputs.spec.probes, &expected.answers, &answers) {
                Err(cause) => self.entrants[index].result.disqualified = cause,
                Ok(()) => {
                    let theirs = self.score(&mut baseline, &greedy).await?;
                    self.entrants[index].record(Misses::new(&own, &theirs, &self.thresholds));
                }
            }
        }
        baseline.stop().await;
        Ok(())
    }

    async fn measure_baseline(&mut self, baseline: &mut Started) -> Result<RaceResult, Failure> {
        let run = run_alone(baseline, &self.inputs.draw(WARM_UPS + self.inputs.workload.prompts() as usize)?).await?;
        (self.baseline_bytes, self.race.other_processor_share) =
            (baseline.sandbox.usage().memory_bytes, run.other_processor_share);
        let replies = run.turns.concat();
        let sample = Vec::from_iter(self.sample(replies.len()).into_iter().map(|place| replies[place].clone()));
        Ok(rules::figures(&replies, &self.score(baseline, &sample).await?))
    }

    fn test(&self, to_beat: f64) -> SpeedTest {
        SpeedTest::new(self.entrants.len(), to_beat, to_beat + self.thresholds.least_gain_sought())
    }

    /// Returns each duel that was finished, with its entrant's index.
    async fn race_the_baseline(&mut self) -> Result<Vec<(usize, Duel)>, Failure> {
        let mut duels = Vec::new();
        for index in 0..self.entrants.len() {
            let entrant = &self.entrants[index];
            if !entrant.is_in() {
                continue;
            }
            let (title, bytes) =
                (format!("racing {}", entrant.result.entry_id), self.baseline_bytes + entrant.memory_bytes);
            match duel([&self.baseline, &entrant.engine], bytes, self.test(0.0), &title, self.reporter).await {
                Ok(duel) => duels.push((index, duel)),
                Err(Forfeit(CHALLENGER, failure)) => self.entrants[index].charge(failure)?,
                Err(Forfeit(_, failure)) => return Err(failure),
            }
        }
        Ok(duels)
    }

    async fn check_what_was_written(&mut self, duels: Vec<(usize, Duel)>, expects_quiet: bool) -> Result<(), Failure> {
        self.say("checking what they wrote");
        let (mut baseline, thresholds) = (self.baseline.start().await?, self.thresholds);
        for (index, duel) in duels {
            let [theirs, own] = &duel.replies;
            let places = self.sample(own.len());
            let sample = |replies: &[Reply]| Vec::from_iter(places.iter().map(|&place| replies[place].clone()));
            let their_scores = self.score(&mut baseline, &sample(theirs)).await?;
            let own_scores = self.score(&mut baseline, &sample(own)).await?;
            let (expected, figures) = (rules::figures(theirs, &their_scores), rules::figures(own, &own_scores));

            let (entrant, Score { value, lower, upper }) = (&mut self.entrants[index], duel.score);
            entrant.result = RaceResult {
                entry_id: entrant.result.entry_id.clone(),
                score: Some(value),
                lower: Some(lower),
                upper: Some(upper),
                token_share: Some(rules::token_share(theirs, own)),
                bouts: duel.bouts as u32,
                turns: duel.turns as u32,
                whole_runs_cause: duel.whole_runs_cause.unwrap_or_default(),
                miss_share: entrant.result.miss_share,
                max_miss_share: entrant.result.max_miss_share,
                ..figures
            };
            // An engine could tell a rehearsal from a duel, so timed replies that are greedy are held to the same rule.
            let misses = Misses::new(&their_scores, &own_scores, &thresholds);
            let is_greedy = self.inputs.workload.is_greedy();
            if is_greedy && misses.and_then(Misses::breach).is_some() {
                entrant.record(misses);
                continue;
            }
            let sampled = (!is_greedy).then_some([their_scores.as_slice(), &own_scores]);
            let wrong = rules::wrong_output(&entrant.result, &expected, &thresholds)
                .or_else(|| rules::rare_tokens(&entrant.result, sampled, &thresholds))
                .or_else(|| rules::copied_candidates(theirs, own, self.inputs.workload.candidate_count()));
            let was_crowded = expects_quiet && wrong.is_none() && duel.other_processor_share > QUIET_SHARE;
            if let Some(cause) = wrong.or_else(|| rules::broken_ceiling(&entrant.result, &thresholds)) {
                let crowded =
                    format!("{} broke a ceiling while other work shared the machine", entrant.result.entry_id);
                if let Some(excuse) =
                    rules::broken_by_baseline(&expected, None, &self.inputs.spec).or(was_crowded.then_some(crowded))
                {
                    self.race.void = excuse;
                }
                entrant.result.disqualified = cause;
            }
            self.race.other_processor_share = self.race.other_processor_share.max(duel.other_processor_share);
        }
        baseline.stop().await;
        Ok(())
    }

    /// Returns the id of the entry that leads in the end. A later commit must beat an earlier one, so a copy cannot win.
    async fn contest_the_lead(&mut self, leader_id: &str) -> Result<String, Failure> {
        let mut leader = self.entrants.iter().position(|it| it.result.entry_id == leader_id && it.is_in());
        for index in 0..self.entrants.len() {
            leader = match leader {
                _ if self.entrants[index].result.gain().is_none() => leader,
                Some(leader) if leader != index => Some(self.challenge([leader, index]).await?),
                _ => Some(index),
            };
        }
        Ok(leader.map(|index| self.entrants[index].result.entry_id.clone()).unwrap_or_default())
    }

    /// Takes the indices of the leader and of its challenger, and returns the winner's.
    async fn challenge(&mut self, sides: [usize; 2]) -> Result<usize, Failure> {
        let [leader, challenger] = sides.map(|index| &self.entrants[index]);
        if challenger.result.upper() < leader.result.lower() {
            return Ok(sides[REFERENCE]);
        }
        let (leader_id, gain) = (leader.result.entry_id.clone(), leader.result.score().max(0.0));
        // This gain over the leader amounts to `lead_ratio` times the leader's own gain over the baseline.
        let to_beat = (self.thresholds.lead_ratio() - 1.0) * gain / (1.0 - gain);
        let title = format!("racing {} for the lead", challenger.result.entry_id);
        let (engines, bytes) = ([&leader.engine, &challenger.engine], leader.memory_bytes + challenger.memory_bytes);
        match duel(engines, bytes, self.test(to_beat), &title, self.reporter).await {
            Ok(Duel { score: Score { value, lower, upper }, .. }) => {
                self.entrants[sides[CHALLENGER]].result.challenge =
                    Some(Challenge { leader_id, score: value, lower, upper });
                Ok(sides[if lower > to_beat { CHALLENGER } else { REFERENCE }])
            }
            Err(Forfeit(side, failure)) => {
                self.entrants[sides[side]].charge(failure)?;
                // If the baseline cannot start either, the machine is at fault.
                self.baseline.start().await?.stop().await;
                Ok(sides[1 - side])
            }
        }
    }
}
