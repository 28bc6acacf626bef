//! PMI-1's `PMI_process_mapping`, which says what machine each PE is on.
//!
//! A mapping is `(vector,ITEM,...)`, and its items repeat until all PEs are placed. An item is one
//! of:
//!
//! | Item | Meaning |
//! |---|---|
//! | `(2,3,4)` | Four PEs on each of three machines, starting at machine 2 |
//! | `2` | One PE on machine 2 |
//! | `[ITEM,...]x5` | Those items, five times |

/// Each PE's machine, or `None` if the text is not a valid mapping.
pub fn machines(mapping: &str, size: usize) -> Option<Vec<u32>> {
    let mut parser = Parser { rest: mapping.strip_prefix("(vector,")?, size };
    let once = parser.items(false)?;
    (parser.rest == ")").then(|| once.into_iter().cycle().take(size).collect())
}

struct Parser<'a> {
    rest: &'a str,
    /// The job's size. No list grows longer than this, whatever counts the text holds.
    size: usize,
}

impl Parser<'_> {
    fn take(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(token)?;
        Some(())
    }

    fn number(&mut self) -> Option<u32> {
        let digits = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let number = self.rest[..digits].parse().ok()?;
        self.rest = &self.rest[digits..];
        Some(number)
    }

    /// A number above zero that follows `token`.
    fn count_after(&mut self, token: &str) -> Option<u32> {
        self.take(token)?;
        self.number().filter(|&count| count > 0)
    }

    fn items(&mut self, in_brackets: bool) -> Option<Vec<u32>> {
        let mut machines = Vec::new();
        loop {
            let room = self.size - machines.len();
            if !in_brackets && self.take("[").is_some() {
                let once = self.items(true)?;
                let times = self.count_after("]x")? as usize;
                machines.extend(once.iter().cycle().take(room.min(once.len() * times)));
            } else if self.take("(").is_some() {
                let first = self.number()?;
                let end = first.checked_add(self.count_after(",")?)?;
                let each = self.count_after(",")? as usize;
                self.take(")")?;
                let pes = (first..end).flat_map(|machine| std::iter::repeat_n(machine, each));
                machines.extend(pes.take(room));
            } else {
                machines.extend(std::iter::once(self.number()?).take(room));
            }
            if self.take(",").is_none() {
                return Some(machines);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::machines;

    #[test]
    fn every_kind_of_item_is_read_and_the_list_repeats() {
        for (text, expected) in [
            ("(vector,(0,2,2),(2,1,1))", &[0, 0, 1, 1, 2, 0, 0][..]),
            ("(vector,0)", &[0]),
            ("(vector,(0,1,2),1)", &[0, 0, 1]),
            ("(vector,[(0,2,1)]x2)", &[0, 1, 0, 1]),
            ("(vector,2,[(0,1,2),1]x2,[3,4]x2,0)", &[2, 0, 0, 1, 0, 0, 1, 3, 4, 3, 4, 0]),
            ("(vector,[(0,4000000000,4000000000)]x4000000000)", &[0, 0]),
        ] {
            assert_eq!(machines(text, expected.len()).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_is_no_mapping_is_refused() {
        for items in ["", "(0,0,1)", "(0,1)", "(4294967295,2,1)", "[0]", "[0]x0", "[[0]x2]x2", "0,"]
        {
            assert_eq!(machines(&format!("(vector,{items})"), 3), None, "{items}");
        }
        assert_eq!(machines("", 3), None);
    }

    #[test]
    fn a_damaged_mapping_places_every_pe_or_is_refused() {
        let parts: Vec<_> = "(vector, ( ) , 0 1 4000000000 - [ ]x é \0".split(' ').collect();
        let (mut random, mut read) = (fastrand::Rng::with_seed(11), 0);
        for _ in 0..100_000 {
            let mut text = "(vector,(0,1,1),[(1,2,3),4]x2)".to_string();
            for _ in 0..random.usize(..4) {
                let at = text.floor_char_boundary(random.usize(..=text.len()));
                let end = text.ceil_char_boundary(at + random.usize(..3));
                text.replace_range(at..end, parts[random.usize(..parts.len())]);
            }
            if let Some(machines) = machines(&text, 9) {
                assert_eq!(machines.len(), 9);
                read += 1;
            }
        }
        assert!(read > 10_000);
    }
}
