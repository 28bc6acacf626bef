//! Reading lists of hosts, as Open MPI, Hydra and Slurm write them.

use anyhow::{Context, Result, bail, ensure};
use farside_core::api::limits::MAX_JOB;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::Path;

const MAX_FILE: u64 = 16 << 20;
/// The longest name in DNS.
const MAX_NAME: usize = 253;
const FORMS: &str = "NAME, NAME:PES or NAME slots=PES";

/// A machine, and the number of PEs that the user has allowed on it.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub slots: Option<u32>,
}

/// Hosts in the order that they were named, with any repeats.
#[derive(Default)]
pub struct HostList {
    pub hosts: Vec<Host>,
    /// The settings in the list that only other launchers use, such as `port`.
    pub ignored: std::collections::BTreeSet<String>,
}

/// The hosts that one word names, and the settings that follow that word.
#[derive(Default)]
struct HostEntry {
    names: Vec<String>,
    slots: Option<u32>,
    max_slots: Option<u32>,
    /// Whether the last setting was an ignored one. Its value may continue past a comma, as in
    /// Hydra's `binding=user:0,1`.
    is_in_ignored: bool,
}

impl HostList {
    pub fn read(&mut self, file: &Path) -> Result<()> {
        let mut bytes = Vec::new();
        std::fs::File::open(file)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE,
            "the file is past the limit of {} MiB",
            MAX_FILE >> 20
        );
        ensure!(!bytes.contains(&0), "the file is not plain text; save it as UTF-8");
        self.add(&String::from_utf8_lossy(&bytes))
    }

    /// Adds the hosts in `text`. Commas and line breaks separate them, and `#` starts a comment.
    pub fn add(&mut self, text: &str) -> Result<()> {
        let before = self.hosts.len();
        for line in text.split(['\n', '\r']) {
            let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
            self.add_line(line).with_context(|| format!("{:?}", abridged(line.trim())))?;
        }
        ensure!(self.hosts.len() > before, "no host is named");
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Result<()> {
        let mut entry = HostEntry::default();
        for field in fields(line) {
            for (index, word) in words(field).iter().enumerate() {
                let is_number = word.bytes().all(|byte| byte.is_ascii_digit());
                if is_number && entry.is_in_ignored {
                    continue;
                }
                let starts_with_key = word.split_once('=').is_some_and(|(key, _)| is_key(key));
                let settings = if index == 0 && !is_number && !starts_with_key {
                    self.finish(std::mem::take(&mut entry))?;
                    let (names, rest) = split_names(word)?;
                    entry.names = names;
                    rest
                } else {
                    word
                };
                ensure!(!entry.names.is_empty(), "it does not start with a host's name");
                self.apply(settings, &mut entry)?;
            }
        }
        self.finish(entry)
    }

    /// Reads a count, `KEY=VALUE`, or Hydra's `COUNT:KEY=VALUE`.
    fn apply(&mut self, text: &str, entry: &mut HostEntry) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let (key, value) = text.split_once('=').unwrap_or(("slots", text));
        if let Some((count, _)) = key.split_once(':') {
            self.apply(count, entry)?;
            return self.apply(&text[count.len() + 1..], entry);
        }
        let key = key.to_ascii_lowercase();
        entry.is_in_ignored = false;
        let field = match &*key {
            "slots" | "cpu" | "count" => &mut entry.slots,
            "max_slots" | "max-slots" => &mut entry.max_slots,
            _ => {
                ensure!(is_key(&key) || entry.slots.is_some(), "it is not {FORMS}");
                entry.is_in_ignored = true;
                self.ignored.insert(key);
                return Ok(());
            }
        };
        let count = value.parse().ok().filter(|&count| count > 0);
        ensure!(count.is_some(), "{:?} is no count of PEs; a host is {FORMS}", abridged(value));
        ensure!(field.is_none(), "a host has two counts");
        *field = count;
        Ok(())
    }

    fn finish(&mut self, HostEntry { names, slots, max_slots, .. }: HostEntry) -> Result<()> {
        ensure!(
            self.hosts.len() + names.len() <= MAX_JOB,
            "it is past the limit of {MAX_JOB} hosts"
        );
        self.hosts.extend(names.into_iter().map(|name| Host { name, slots: slots.or(max_slots) }));
        Ok(())
    }
}

fn is_key(word: &str) -> bool {
    const KEYS: &str = "slots cpu count max_slots max-slots port user username ifhn binding";
    KEYS.split(' ').any(|key| key.eq_ignore_ascii_case(word))
}

fn abridged(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

/// Cuts at the commas that are outside brackets.
fn fields(line: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    line.split(move |c| {
        in_brackets = c == '[' || in_brackets && c != ']';
        c == ',' && !in_brackets
    })
}

/// Cuts at white space, but keeps `a : 4`, `slots = 4`, `slots 4` and `n[1, 2]` as one word each.
fn words(field: &str) -> Vec<String> {
    let (mut words, mut in_brackets) = (Vec::<String>::new(), false);
    for piece in field.split_whitespace() {
        match words.last_mut() {
            Some(last)
                if in_brackets
                    || last.ends_with([':', '=']) && !last.ends_with("::")
                    || piece.starts_with([':', '=']) =>
            {
                *last += piece
            }
            _ => words.push(piece.into()),
        }
        in_brackets =
            piece.rfind(['[', ']']).map_or(in_brackets, |at| piece[at..].starts_with('['));
    }
    if let [_, key, count, ..] = &mut words[..]
        && key.eq_ignore_ascii_case("slots")
    {
        *key += &format!("={}", std::mem::take(count));
    } else if let [_, word, ..] = &mut words[..]
        && word.get(..6).is_some_and(|key| key.eq_ignore_ascii_case("slots:"))
    {
        word.replace_range(5..6, "=");
    }
    words.retain(|word| !word.is_empty());
    words
}

/// The names that a word starts with, and what follows the `:` or `=` after them.
fn split_names(word: &str) -> Result<(Vec<String>, &str)> {
    let bracketed = word.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let (address, rest) = bracketed.unwrap_or((word, ""));
    if let Ok(parsed) = address.split('%').next().unwrap_or_default().parse::<Ipv6Addr>() {
        // Every external launcher would read the address's colons as the start of a count.
        ensure!(parsed.is_loopback(), "other launchers take no IPv6 address; give the host's name");
        return Ok((vec!["localhost".into()], rest.strip_prefix(':').unwrap_or(rest)));
    }
    let (pattern, rest) = word.split_once([':', '=']).unwrap_or((word, ""));
    let names = expand(pattern)?;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._@".contains(c);
    let is_name = |name: &String| name.chars().all(is_plain) && name.starts_with(|c| c != '-');
    ensure!(names.iter().all(is_name), "{:?} is not a host's name", abridged(pattern));
    Ok((names, rest))
}

/// Expands Slurm's ranges, as in `rack[1-2]-node[01-04,07]`.
fn expand(mut pattern: &str) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    while !pattern.is_empty() {
        let (prefix, numbers, rest) = match pattern.split_once('[') {
            Some((prefix, rest)) => {
                let (ranges, rest) = rest.split_once(']').context("a `[` has no `]`")?;
                (prefix, numbers(ranges, MAX_JOB / names.len())?, rest)
            }
            None => (pattern, vec![String::new()], ""),
        };
        let len = names[0].len() + prefix.len() + numbers[0].len();
        ensure!(len <= MAX_NAME, "a host's name is past the limit of {MAX_NAME} characters");
        let extended = |name| numbers.iter().map(move |number| format!("{name}{prefix}{number}"));
        (names, pattern) = (names.iter().flat_map(extended).collect(), rest);
    }
    Ok(names)
}

/// Expands ranges such as `01-04,07`, and fails if that gives more than `most` numbers. Each number
/// is padded with zeros to the width of the first in its range.
fn numbers(ranges: &str, most: usize) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len().min(MAX_NAME + 1);
        let (Ok(first), Ok(last)) = (first.parse::<u128>(), last.parse::<u128>()) else {
            bail!("{:?} is not a number or a range such as 01-04", abridged(range));
        };
        ensure!(first <= last, "the range {} runs backwards", abridged(range));
        let has_enough_stack = last - first < (most - numbers.len()) as u128;
        ensure!(has_enough_stack, "it is past the limit of {MAX_JOB} hosts");
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String> {
        let mut list = HostList::default();
        list.add(text)?;
        let show =
            |Host { name, slots }| slots.map_or(format!("{name} "), |n| format!("{name}:{n} "));
        Ok(list.hosts.into_iter().map(show).collect::<String>().trim_end().into())
    }

    #[test]
    fn hosts_as_people_type_them() {
        for (text, hosts) in [
            (" a , b:1,", "a b:1"),
            (
                "\u{feff}# rack, left\r\n\r\na  SLOTS = 2 max_slots=8 # old\r\n\tb : 4\r\n",
                "a:2 b:4",
            ),
            ("a slots=2, max_slots=4, b max-slots=3", "a:2 b:3"),
            ("a 2\nb=3\nc slots 4\nd slots:5\ne,6\nf\u{a0}cpu=7", "a:2 b:3 c:4 d:5 e:6 f:7"),
            ("a:2 binding=user:0,1\nb:3:ifhn=x\nc port=22", "a:2 b:3 c"),
            ("::1, [::1]:2, ::1 slots=3", "localhost localhost:2 localhost:3"),
            ("n[08-10, 7]:2,me@10.0.0.[1-2]", "n08:2 n09:2 n10:2 n7:2 me@10.0.0.1 me@10.0.0.2"),
            ("r[1-2]n[9-10].x", "r1n9.x r1n10.x r2n9.x r2n10.x"),
        ] {
            assert_eq!(read(text).unwrap(), hosts, "{text:?}");
        }
    }

    #[test]
    fn what_is_no_list_of_hosts_is_refused() {
        let texts = "|# none|a:0|a:two|a b c|-oProxyCommand=x|a;b|:|4|slots=2|a:1:2|a:1 slots=2|a slot=2|\
            fe80::1%eth0|[2001:db8::1]:4|n[1|n[]|n[4-1]|n[a-c]|n[1-9999999999]|n[1-1100][1-1000]|\
            n[1-600000],m[1-600000]";
        for text in texts.split('|') {
            assert!(read(text).is_err(), "{text:?}");
        }
    }
}
