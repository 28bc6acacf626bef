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

use crate::pe::Pe;

/// The PEs on the machine of `me`, in ascending order, or `None` if the text is not a valid mapping. The mapping is
/// not expanded, so the work grows with that machine's PEs and not with the job's.
pub fn machine_pes(mapping: &str, me: Pe, size: usize) -> Option<Vec<usize>> {
    let mut parser = Parser { rest: mapping.strip_prefix("(vector,")? };
    let items = parser.items(false).filter(|_| parser.rest == ")")?;
    let (all, mut pes) = (Item::repeated(items, size), Vec::new());
    all.find(all.machine_of(me.0), 0, size, &mut pes);
    Some(pes)
}

enum Item {
    /// `each` PEs on each of `count` machines from `first` on.
    Block { first: usize, count: usize, each: usize },
    /// The `items`, which place `period` PEs, so many `times`.
    Repeated { items: Vec<Item>, period: usize, times: usize },
}

impl Item {
    fn repeated(items: Vec<Self>, times: usize) -> Self {
        let period = items.iter().map(Self::len).fold(0, usize::saturating_add);
        Self::Repeated { items, period, times }
    }

    /// How many PEs the item places.
    fn len(&self) -> usize {
        match *self {
            Self::Block { count, each, .. } => count * each,
            Self::Repeated { period, times, .. } => period.saturating_mul(times),
        }
    }

    /// The machine of the PE at `index` among the item's.
    fn machine_of(&self, index: usize) -> usize {
        match self {
            Self::Block { first, each, .. } => first + index / each,
            Self::Repeated { items, period, .. } => {
                let (mut index, mut at) = (index % period, 0);
                while index >= items[at].len() {
                    (index, at) = (index - items[at].len(), at + 1);
                }
                items[at].machine_of(index)
            }
        }
    }

    /// Adds the PEs below `size` that the item puts on `machine`, if the item's first PE is `start`.
    fn find(&self, machine: usize, mut start: usize, size: usize, pes: &mut Vec<usize>) {
        match *self {
            Self::Block { first, count, each } if (first..first + count).contains(&machine) => {
                pes.extend((start.saturating_add((machine - first) * each)..size).take(each));
            }
            Self::Block { .. } => {}
            Self::Repeated { ref items, times, .. } => {
                for _ in 0..times {
                    let found = pes.len();
                    for item in items {
                        item.find(machine, start, size, pes);
                        start = start.saturating_add(item.len());
                    }
                    if pes.len() == found {
                        break;
                    }
                }
            }
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn take(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(token)?;
        Some(())
    }

    fn number(&mut self) -> Option<usize> {
        let digits = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let number: u32 = self.rest[..digits].parse().ok()?;
        self.rest = &self.rest[digits..];
        Some(number as usize)
    }

    /// A number above zero that follows `token`.
    fn count_after(&mut self, token: &str) -> Option<usize> {
        self.take(token)?;
        self.number().filter(|&count| count > 0)
    }

    fn items(&mut self, in_brackets: bool) -> Option<Vec<Item>> {
        let mut items = Vec::new();
        loop {
            items.push(if !in_brackets && self.take("[").is_some() {
                Item::repeated(self.items(true)?, self.count_after("]x")?)
            } else if self.take("(").is_some() {
                let (first, count) = (self.number()?, self.count_after(",")?);
                let each = self.count_after(",")?;
                u32::try_from(first + count).ok().and(self.take(")"))?;
                Item::Block { first, count, each }
            } else {
                Item::Block { first: self.number()?, count: 1, each: 1 }
            });
            if self.take(",").is_none() {
                return Some(items);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each PE, the lowest PE on its machine.
    fn machines(text: &str, size: usize) -> Option<Vec<usize>> {
        let lists: Vec<_> =
            (0..size).map(|pe| machine_pes(text, Pe(pe), size)).collect::<Option<_>>()?;
        for (pe, list) in lists.iter().enumerate() {
            assert!(list.contains(&pe) && list.is_sorted(), "{text}");
            assert!(list.iter().all(|&other| lists[other] == *list), "{text}");
        }
        Some(lists.iter().map(|list| list[0]).collect())
    }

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
            let lowest = |machine| expected.iter().position(|other| other == machine).unwrap();
            let expected: Vec<_> = expected.iter().map(lowest).collect();
            assert_eq!(machines(text, expected.len()).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_mapping_is_not_expanded() {
        // No machine could list the PEs of this job.
        let (size, machines) = (1 << 40, 1 << 30);
        let pes = machine_pes(&format!("(vector,(0,{machines},1))"), Pe(7), size).unwrap();
        assert_eq!(pes, Vec::from_iter((7..size).step_by(machines)));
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
        for _ in 0..20_000 {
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
        assert!(read > 2000);
    }
}
