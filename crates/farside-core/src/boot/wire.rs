//! The text of PMI-1, for both ends: one line of `key=value` words for each message.

/// How the name of a job's store starts under Farside's own launcher.
pub const STORE_PREFIX: &str = "farside_";

/// The longest line that either end accepts.
pub const MAX_LINE: usize = 4096;

/// One line.
#[derive(Clone, Copy)]
pub struct Message<'a>(pub &'a str);

impl<'a> Message<'a> {
    /// The value of the first word with this key.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.0.split_ascii_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }
}

/// Each PE's machine, from a mapping such as `(vector,(0,2,4),(2,1,3))`. A triple is a first machine,
/// a count of machines and the PEs on each, and the list repeats until all PEs are placed.
pub fn machines(mapping: &str, size: usize) -> Option<Vec<u32>> {
    let numbers =
        mapping.strip_prefix("(vector,")?.split(['(', ')', ',']).filter(|word| !word.is_empty());
    let numbers: Vec<u32> = numbers.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let (triples @ [_, ..], []) = numbers.as_chunks() else { return None };
    triples
        .iter()
        .all(|&[first, count, each]| count > 0 && each > 0 && first.checked_add(count).is_some())
        .then(|| {
            let places = |&[first, count, each]: &[u32; 3]| {
                (first..first + count).flat_map(move |m| std::iter::repeat_n(m, each as usize))
            };
            triples.iter().cycle().flat_map(places).take(size).collect()
        })
}

#[cfg(test)]
mod tests {
    use super::machines;

    #[test]
    fn mappings_go_in_blocks_and_repeat() {
        assert_eq!(machines("(vector,(0,2,2),(2,1,1))", 7).unwrap(), [0, 0, 1, 1, 2, 0, 0]);
        for text in
            ["", "(vector,)", "(vector,(0,0,1))", "(vector,(0,1))", "(vector,(4294967295,2,1))"]
        {
            assert_eq!(machines(text, 3), None);
        }
    }

    #[test]
    fn any_text_gives_an_answer_of_the_right_form() {
        const PARTS: [&str; 14] = [
            "(vector,",
            "(",
            ")",
            ",",
            "0",
            "1",
            "4000000000",
            "-",
            "=",
            " ",
            "\n",
            "cmd",
            "é",
            "\0",
        ];
        let (mut random, mut read) = (fastrand::Rng::with_seed(11), 0);
        for _ in 0..100_000 {
            let mut text = ["(vector,(0,1,1),(1,2,3))", "cmd=put key=a value=b"][random.usize(..2)]
                .to_string();
            for _ in 0..random.usize(..4) {
                let at = text.floor_char_boundary(random.usize(..=text.len()));
                text.replace_range(
                    at..text.ceil_char_boundary(at + random.usize(..3)),
                    PARTS[random.usize(..PARTS.len())],
                );
            }
            read +=
                machines(&text, 9).inspect(|machines| assert_eq!(machines.len(), 9)).iter().count();
            let value = super::Message(&text).get("cmd");
            assert!(value.is_none_or(
                |value| text.contains(&format!("cmd={value}")) && !value.contains([' ', '\n'])
            ));
        }
        assert!(read > 10_000);
    }

    #[test]
    fn a_key_matches_whole_and_its_value_may_hold_equals_signs() {
        let message = super::Message("cmd=put  keys=no key=a value=b=c\n");
        assert_eq!(message.get("key"), Some("a"));
        assert_eq!(message.get("value"), Some("b=c"));
        assert_eq!(message.get("rc"), None);
    }
}
