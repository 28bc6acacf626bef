//! Rewrites an `mpirun`-style command line into a form that clap can parse.

use clap::{Arg, Command};
use std::ffi::OsString;

/// Cuts `OPTIONS PROGRAM ARGUMENTS : OPTIONS PROGRAM ARGUMENTS` at each colon, and gives two dashes
/// to long options that have one, such as `-np`. After `--`, a colon is an argument like any other.
pub fn segments(mut command: Command, words: impl Iterator<Item = OsString>) -> Vec<Vec<OsString>> {
    command.build();
    let (mut words, mut segments) = (words.peekable(), Vec::new());
    loop {
        let mut segment = vec![OsString::from(command.get_name())];
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            if word == "--" {
                segment.push(word);
                segment.extend(&mut words);
            } else {
                let (word, values) = respell(&command, word);
                segment.push(word);
                segment.extend(words.by_ref().take(values));
            }
        }
        segment.extend(std::iter::from_fn(|| words.next_if(|word| word != ":")));
        segments.push(segment);
        if words.next().is_none() {
            return segments;
        }
    }
}

/// An option as clap spells it, and how many of the next words are its values.
fn respell(command: &Command, word: OsString) -> (OsString, usize) {
    let text = word.to_string_lossy();
    let bare = text.trim_start_matches('-');
    let name = bare.split('=').next().unwrap_or_default();
    let values = |option: &Arg| {
        if name == bare { option.get_num_args().map_or(0, |range| range.min_values()) } else { 0 }
    };
    let is_long = |option: &&Arg| {
        option
            .get_all_aliases()
            .into_iter()
            .flatten()
            .chain(option.get_long())
            .any(|long| long == name)
    };
    let is_short = |option: &&Arg| {
        let mut letters =
            option.get_all_short_aliases().into_iter().flatten().chain(option.get_short());
        letters.any(|letter| name.parse() == Ok(letter))
    };
    if let Some(option) = command.get_arguments().find(is_long) {
        let dash = if text.starts_with("--") { "" } else { "-" };
        ([dash.as_ref(), word.as_os_str()].into_iter().collect(), values(option))
    } else {
        let values = command.get_arguments().find(is_short).map_or(0, values);
        (word, values)
    }
}
