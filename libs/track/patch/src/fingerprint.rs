//! A hash of the code that a patch changes. It ignores comments, line numbers, and white space outside strings.

use std::collections::BTreeMap;

/// The extensions of files whose comments begin with `#`. All others are taken to use `//` and `/* */`.
const WITH_HASH_COMMENTS: [&str; 8] = ["py", "pyi", "pyx", "sh", "toml", "yaml", "yml", "rb"];
const WITH_INDENTED_BLOCKS: [&str; 3] = ["py", "pyi", "pyx"];

pub fn fingerprint(patch: &[u8]) -> String {
    let (patch, mut files) = (String::from_utf8_lossy(patch), BTreeMap::<&str, [String; 2]>::new());
    let (mut lines, mut file) = (patch.lines(), "");
    while let Some(line) = lines.next() {
        if let Some(name) = line.strip_prefix("--- ").or(line.strip_prefix("+++ ")).filter(|name| *name != "/dev/null")
        {
            file = name.split('\t').next().and_then(|name| name.split_once('/')).map_or(name, |(_, path)| path);
        } else if let Some(counts) = line_counts(line) {
            for run in runs(&mut lines, counts, file.rsplit_once('.').map_or("", |(_, ending)| ending)) {
                files.entry(file).or_default().iter_mut().zip(run).for_each(|(all, code)| *all += &code);
            }
        }
    }
    files.retain(|_, [removed, added]| !removed.is_empty() || !added.is_empty());
    // A patch that changes no code, such as a rename, is identified by the files that it names.
    let named = Vec::from_iter(patch.lines().filter(|line| files.is_empty() && line.starts_with("diff ")));
    blake3::hash(format!("{files:?} {named:?}").as_bytes()).to_string()
}

/// How many old and new lines follow a hunk's header.
fn line_counts(line: &str) -> Option<[usize; 2]> {
    let mut ranges = line.strip_prefix("@@ ")?.split(' ');
    let mut count = || ranges.next()?.split_once(',').map_or(Some(1), |(_, count)| count.parse().ok());
    Some([count()?, count()?])
}

/// The code that each run of changed lines removes and adds.
fn runs<'a>(lines: &mut impl Iterator<Item = &'a str>, mut left: [usize; 2], ending: &str) -> Vec<[String; 2]> {
    let (mut runs, mut run) = (Vec::new(), <[Vec<String>; 2]>::default());
    let mut readers = [Reader { ending, in_comment: false, in_statement: false }; 2];
    while left != [0, 0]
        && let Some(line) = lines.next()
    {
        let (mark, text) = line.split_at_checked(1).unwrap_or((" ", ""));
        let sides: &[usize] = match mark {
            "-" => &[0],
            "+" => &[1],
            "\\" => continue,
            _ => &[0, 1],
        };
        for &side in sides {
            left[side] = left[side].saturating_sub(1);
            run[side].extend(readers[side].line(text));
        }
        if sides.len() == 2 {
            runs.push(difference(std::mem::take(&mut run)));
        }
    }
    runs.push(difference(run));
    runs
}

/// Drops the lines that both sides begin or end with, so a line that only gained a comment is not a change.
fn difference([old, new]: [Vec<String>; 2]) -> [String; 2] {
    let start = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    let end = old[start..].iter().rev().zip(new[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    [old, new].map(|lines| lines[start..lines.len() - end].concat())
}

/// Reads the old or the new side of a hunk.
#[derive(Clone, Copy)]
struct Reader<'a> {
    ending: &'a str,
    in_comment: bool,
    in_statement: bool,
}

impl Reader<'_> {
    /// Returns a line's code without comments and white space, or `None` if it has none. Indentation is kept where it
    /// decides a statement's block.
    fn line(&mut self, text: &str) -> Option<String> {
        let code = Some(code_of(text, WITH_HASH_COMMENTS.contains(&self.ending), &mut self.in_comment))
            .filter(|it| !it.is_empty())?;
        let goes_on = std::mem::replace(&mut self.in_statement, code.ends_with(['(', '[', '{', ',', '\\']));
        let is_indented = WITH_INDENTED_BLOCKS.contains(&self.ending) && !goes_on && !code.starts_with([')', ']', '}']);
        Some(if is_indented { format!("{}{code}", &text[..text.len() - text.trim_start().len()]) } else { code })
    }
}

fn code_of(line: &str, hash_comments: bool, in_comment: &mut bool) -> String {
    let (mut code, mut letters, mut quote) = (String::new(), line.chars().peekable(), None);
    while let Some(letter) = letters.next() {
        let in_string = quote.is_some();
        match letter {
            _ if *in_comment => *in_comment = letter != '*' || letters.next_if_eq(&'/').is_none(),
            '#' if hash_comments && !in_string => break,
            '/' if !hash_comments && !in_string && letters.next_if_eq(&'/').is_some() => break,
            '/' if !hash_comments && !in_string && letters.next_if_eq(&'*').is_some() => *in_comment = true,
            '\\' if in_string => code.extend([letter].into_iter().chain(letters.next())),
            _ if letter.is_whitespace() && !in_string => {}
            _ => {
                // In the other languages, an apostrophe may be a lifetime or a digit separator, and so opens nothing.
                let is_quote = letter == '"' || (letter == '\'' && hash_comments);
                quote = if in_string { quote.filter(|&open| open != letter) } else { is_quote.then_some(letter) };
                code.push(letter);
            }
        }
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each hunk is given without its header.
    fn of(file: &str, hunks: &[&str]) -> String {
        let with_header = |(hunk, place): (&&str, usize)| {
            let count = |other| hunk.lines().filter(|line| !line.starts_with(other)).count();
            format!("@@ -{place},{} +{place},{} @@ fn main\n{hunk}\n", count('+'), count('-'))
        };
        let hunks: String = hunks.iter().zip(hunks.len()..).map(with_header).collect();
        fingerprint(format!("Subject: {}\n--- a/{file}\n+++ b/{file}\n{hunks}-- \n2.47\n", hunks.len()).as_bytes())
    }

    #[test]
    fn comments_spacing_and_positions_make_no_new_patch() {
        let first = of("a.rs", &[" start();\n-wait(20);\n+wait(fast(2));\n end();"]);
        for copy in [
            &["-wait(20);\n+wait( fast(2) );  "][..],
            &[" start();\r\n-wait(20);\r\n+// Mine.\r\n+\r\n+wait(\r\n+    fast(2)\r\n+); // All mine.\r\n end();"],
            &["-start();\n-wait(20);\n+start(); /* So\n+ quick. */\n+wait(fast(2));"],
            &[" far();\n+// Mine.\n away();", "-wait(20);\n+wait(fast(2));"],
        ] {
            assert_eq!(of("a.rs", copy), first, "{copy:?}");
        }
        assert_eq!(of("a.py", &["+x = f( # Mine.\n+    1\n+)"]), of("a.py", &["+x=f(1)"]));
    }

    #[test]
    fn other_code_makes_a_new_one() {
        let all = [
            of("a.rs", &["+x = 12;"]),
            of("a.rs", &["+x = 21;"]),
            of("a.rs", &["-x = 12;"]),
            of("b.rs", &["+x = 12;"]),
            of("a.rs", &["+#[inline]"]),
            of("a.rs", &["+f(\"a//b\");"]),
            of("a.rs", &["+f(\"a//c\");"]),
            of("a.rs", &["+f(\"a //c\");"]),
            of("a.py", &["+f('#', 1)"]),
            of("a.py", &["+f('#', 2)"]),
            of("a.rs", &["--- x;"]),
            of("a.rs", &["+// Nothing."]),
            of("a.py", &["+x = 4 // 2"]),
            of("a.py", &["+x = 4 // 3"]),
            of("a.py", &["+    x = 4 // 3"]),
            fingerprint(b"diff --git a/a b/b\nrename from a\nrename to b\n"),
        ];
        assert_eq!(std::collections::BTreeSet::from(all.clone()).len(), all.len());
    }
}
