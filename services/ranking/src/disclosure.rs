//! Whether a reply gives away who is in the battle, so that the vote on it was not blind.

use gauntlet_proto::v1::Submission;

/// Shorter names are too often ordinary words.
const LEAST_LETTERS: usize = 4;
const INTRODUCTIONS: [&[&str]; 5] = [&["i", "am"], &["i", "m"], &["name", "is"], &["named"], &["called"]];

/// Runs of letters and runs of digits, so that `SmolLM2-135M` and `smollm 2 135m` read alike.
fn words(text: &str) -> Vec<String> {
    let letters: Vec<_> = text.to_lowercase().chars().collect();
    let runs = letters.chunk_by(|a, b| (a.is_alphabetic(), a.is_numeric()) == (b.is_alphabetic(), b.is_numeric()));
    runs.filter(|run| run[0].is_alphanumeric()).map(String::from_iter).collect()
}

/// A name of several words counts anywhere. One word, or a name's start, counts only in an introduction such as
/// "I am Llama": otherwise an entry called `story` would lose most of its battles from the ratings.
pub fn names(reply: &str, submission: &Submission) -> bool {
    let Some(spec) = &submission.spec else { return false };
    let model = spec.model.split('@').next().and_then(|repo| repo.rsplit('/').find(|part| !part.is_empty()));
    let said = words(reply);
    let has = |phrase: &[String]| said.windows(phrase.len()).any(|window| window == phrase);
    let introduces = |start: &[String]| {
        let follows =
            |at: usize, opening: &[&str]| said[..at].iter().rev().take(opening.len()).eq(opening.iter().rev());
        (0..said.len())
            .any(|at| said[at..].starts_with(start) && INTRODUCTIONS.iter().any(|opening| follows(at, opening)))
    };
    let is_long = |name: &[String]| name.iter().map(|word| word.chars().count()).sum::<usize>() >= LEAST_LETTERS;
    let gives_away = |name: &Vec<String>| {
        let start = (1..=name.len()).map(|count| &name[..count]).find(|start| is_long(start));
        start.is_some_and(|start| name.len() > 1 && has(name) || introduces(start))
    };
    [&submission.id, &spec.name, &spec.display_name, model.unwrap_or_default()].map(words).iter().any(gives_away)
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::SubmissionSpec;

    use super::*;

    #[test]
    fn a_name_counts_however_it_is_spelled_and_an_ordinary_word_does_not() {
        let spec = SubmissionSpec {
            model: "Org/SmolLM2-135M-Instruct@main".into(),
            name: "story".into(),
            display_name: "Night Owl".into(),
            ..SubmissionSpec::default()
        };
        let submission = Submission { id: "story_v1".into(), spec: Some(spec), ..Submission::default() };
        for reply in ["I am smollm 2 135M instruct.", "An AI named SmolLM.", "I’m Story!", "— NIGHT owl", "story_v1"]
        {
            assert!(names(reply, &submission), "{reply}");
        }
        for reply in ["Here is a story.", "I am storyless at night.", "I am a story teller.", ""] {
            assert!(!names(reply, &submission), "{reply}");
        }
        assert!(names("I am GPT-4o", &Submission { id: "gpt-4o-mini_v1".into(), ..submission }));
    }
}
