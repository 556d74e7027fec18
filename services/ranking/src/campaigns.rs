//! Who leads a campaign, worked out from its rounds.

use std::collections::BTreeMap;

use gauntlet_proto::v1::standings_service_server::StandingsService;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::{self, Campaigns};
use tonic::{Request, Response, Status};

pub struct Standings(pub Option<Campaigns>);

#[tonic::async_trait]
impl StandingsService for Standings {
    async fn get_campaign_standings(
        &self,
        request: Request<GetCampaignStandingsRequest>,
    ) -> Result<Response<CampaignStandings>, Status> {
        let id = request.into_inner().campaign;
        let campaigns = self.0.as_ref().ok_or_else(|| client::no_engine_track("ranking"))?;
        let campaign = campaigns.clone().get_campaign(GetCampaignRequest { id: id.clone() }).await?.into_inner();
        let ratio = campaign.spec.and_then(|spec| spec.thresholds).unwrap_or_default().lead_ratio();
        Ok(Response::new(after(&client::rounds(campaigns, &id).await?, ratio)))
    }
}

/// The stored races of release `e57efac` name no leader. It was the best gain of at least `ratio` times the leader's
/// score in the same race, and a tie went to the earlier commit.
fn leader_by_scores<'a>(
    challengers: impl Iterator<Item = &'a RaceResult>,
    leader: Option<&'a RaceResult>,
    ratio: f64,
) -> Option<&'a RaceResult> {
    let beats = |gain: f64| leader.is_none_or(|leader| gain > leader.score() && gain >= leader.score() * ratio);
    challengers.filter(|it| it.gain().is_some_and(beats)).min_by(|a, b| b.score().total_cmp(&a.score())).or(leader)
}

fn after(rounds: &[Round], lead_ratio: f64) -> CampaignStandings {
    let (mut leader, mut latest) = (None::<&RaceResult>, BTreeMap::new());
    for (round, race) in rounds.iter().filter_map(|round| Some((round, round.race.as_ref()?))) {
        let result_of = |id: &String| race.results.iter().find(|result| result.entry_id == *id);
        leader = match &race.leader_id {
            Some(id) => result_of(id),
            None => {
                let defended = leader.map(|before| result_of(&before.entry_id).unwrap_or(before));
                let standing = defended.filter(|now| now.disqualified.is_empty());
                leader_by_scores(round.entry_ids.iter().filter_map(result_of), standing, lead_ratio)
            }
        };
        latest.extend(race.results.iter().map(|result| (&result.entry_id, (round, result))));
    }
    let (leader_id, mut rows) =
        (leader.map(|it| it.entry_id.clone()).unwrap_or_default(), Vec::from_iter(latest.into_values()));
    let class =
        |result: &RaceResult| (result.entry_id != leader_id, !result.disqualified.is_empty(), result.gain().is_none());
    rows.sort_by(|(_, a), (_, b)| class(a).cmp(&class(b)).then(b.score().total_cmp(&a.score())));
    let standing = |(round, result): (&Round, &RaceResult)| CampaignStanding {
        round_id: round.id.clone(),
        gains: result.gain().is_some(),
        result: Some(result.clone()),
    };
    CampaignStandings { standings: rows.into_iter().map(standing).collect(), leader_id }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each score's interval is ±0.05. A score of NaN stands for a disqualification.
    fn round(scores: &[(&str, f64)]) -> Round {
        let result = |&(id, score): &(&str, f64)| RaceResult {
            entry_id: id.into(),
            disqualified: if score.is_nan() { "crashed".into() } else { String::new() },
            score: Some(score),
            lower: Some(score - 0.05),
            ..RaceResult::default()
        };
        let race = Race { results: scores.iter().map(result).collect(), ..Race::default() };
        Round { entry_ids: scores.iter().map(|(id, _)| (*id).into()).collect(), race: Some(race), ..Round::default() }
    }

    #[test]
    fn a_race_that_names_its_leader_outweighs_a_higher_score() {
        let mut named = round(&[("a", 0.2), ("b", 0.3)]);
        named.race.as_mut().unwrap().leader_id = Some("a".into());
        assert_eq!(after(&[round(&[("a", 0.2)]), named], 1.01).leader_id, "a");
    }

    #[test]
    fn stored_races_that_name_no_leader_keep_theirs() {
        let (mut rounds, mut expect) = (Vec::new(), Vec::new());
        for (scores, leader) in [
            (&[("a", 0.04)][..], ""),
            (&[("b", 0.2), ("c", 0.2)], "b"),
            (&[("b", 0.3), ("d", 0.302)], "b"),
            (&[("b", 0.1), ("e", 0.15)], "e"),
            (&[("e", f64::NAN), ("f", 0.01)], ""),
        ] {
            rounds.extend([round(scores), Round::default()]);
            let standings = after(&rounds, 1.01);
            assert_eq!(standings.leader_id, leader);
            expect = standings.standings;
        }
        assert!(expect.into_iter().map(|row| row.result.unwrap().entry_id).eq(["d", "c", "b", "a", "f", "e"]));
    }
}
