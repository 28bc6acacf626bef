//! The file of races that the user does not want to hear of.
//!
//! Each line has one or two patterns, with a comma between them. A pattern is a file, a file and a line, or a routine.
//! Letter case and spaces do not matter, and `#` starts a comment.

use crate::error::{Error, Result};
use std::io::Read;
use std::path::Path;

/// The longest file that is accepted.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Suppressions(Vec<Vec<String>>);

fn normalise(text: &str) -> String {
    text.chars().filter(|c| !c.is_whitespace()).flat_map(char::to_lowercase).collect()
}

/// Whether a pattern matches a site, such as `shmem_long_put at src/halo.c:19`.
fn matches(pattern: &str, site: &str) -> bool {
    let (routine, place) = site.split_once(" at ").unwrap_or((site, ""));
    let place = normalise(place);
    let file = place.rsplit_once(':').map_or(&*place, |(file, _)| file);
    let ends = |path: &str, end: &str| {
        path.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('/'))
    };
    // A report gives a path from the working directory, and the pattern may have more of it.
    let is_same = |path: &str| !path.is_empty() && (ends(path, pattern) || ends(pattern, path));
    pattern == normalise(routine) || is_same(&place) || is_same(file)
}

impl Suppressions {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |problem| Error::Suppressions { path: path.into(), problem };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(error.to_string()))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(refuse("it is longer than 1 MiB".into()));
        }
        Self::parse(&String::from_utf8_lossy(&bytes)).map_err(refuse)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let rule = line.split('#').next().unwrap_or_default();
            let pattern = |text: &str| {
                // A user may paste a whole site from a report.
                let text = normalise(text.rsplit_once(" at ").map_or(text, |(_, place)| place));
                text.trim_start_matches("./").to_owned()
            };
            let patterns: Vec<_> = rule.split(',').map(pattern).filter(|p| !p.is_empty()).collect();
            let is_valid = |pattern: &String| {
                let line =
                    pattern.replace("::", "").split_once(':').map(|(_, line)| line.parse::<u32>());
                line.is_none_or(|line| line.is_ok()) && !pattern.contains(char::is_control)
            };
            if patterns.len() > 2 || !patterns.iter().all(is_valid) {
                return Err(format!(
                    "line {number} is not one or two places with a comma between them, as in `halo.c:19, halo.c:31`"
                ));
            }
            rules.extend((!patterns.is_empty()).then_some(patterns));
        }
        Ok(Self(rules))
    }

    /// Whether a rule silences the mistake that involves these two sites.
    pub fn cover(&self, [a, b]: [&str; 2]) -> bool {
        self.0.iter().any(|rule| match &rule[..] {
            [first, second] => {
                [(a, b), (b, a)].iter().any(|(a, b)| matches(first, a) && matches(second, b))
            }
            rule => matches(&rule[0], a) || matches(&rule[0], b),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SITES: [&str; 2] = ["shmem_long_put at src/my halo.c:19", "a load at src/main.c:7"];

    #[test]
    fn rules_match_as_people_type_them() {
        for (text, covers) in [
            ("my halo.c:19", true),
            ("\u{feff}\r\n  MAIN.C : 7 ,./src/my halo.c:19  # known\r\n\r\n", true),
            ("a load at src/main.c:7", true),
            ("/home/me/src/main.c", true),
            ("shmem_long_put, main.c,", true),
            ("Cell::put", false),
            ("main.c:70\nain.c:7\n# main.c", false),
            ("main.c:7, main.c:7", false),
            ("", false),
        ] {
            assert_eq!(Suppressions::parse(text).unwrap().cover(SITES), covers, "{text:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in ["a.c:1 b.c:2", "a.c, b.c, c.c", "a.c:x", "a.c:", "a\0.\0c\0"] {
            let problem = Suppressions::parse(&format!("a.c\n\n{line}")).err().unwrap();
            assert!(problem.starts_with("line 3 "), "{line:?}");
        }
    }
}
