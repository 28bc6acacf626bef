//! Delegates a job that runs on other machines to an installed launcher: Hydra, Open MPI's or
//! Slurm's.

use super::options::Options;
use super::placement::RankBlock;
use super::program::Program;
use crate::topology::Level;
use anyhow::{Context, Result, bail, ensure};
use farside_core::api::say;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{fork, getpid, getppid};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

struct RemoteJob<'a> {
    options: &'a Options,
    programs: &'a [Program],
    /// Each PE's host.
    hosts: Vec<&'a str>,
}

/// Replaces this process with the first of those launchers that is installed.
pub fn exec_launcher(options: &Options, programs: &[Program], blocks: &[RankBlock]) -> Result<u8> {
    let hosts = blocks.iter().flat_map(|b| std::iter::repeat_n(&*b.host, b.pes as usize)).collect();
    let job = RemoteJob { options, programs, hosts };
    ensure!(
        programs.iter().flat_map(|program| &program.command).all(|word| word != ":"),
        "other launchers would take the argument `:` as the start of another program; \
         pass it from a script"
    );
    type Describe<'a> = fn(&RemoteJob<'a>, &mut Command) -> Result<()>;
    let launchers: [(_, Describe); 4] = [
        ("mpiexec.hydra", RemoteJob::for_hydra),
        ("prterun", RemoteJob::for_open_mpi),
        ("orterun", RemoteJob::for_open_mpi),
        ("srun", RemoteJob::for_slurm),
    ];
    options.time_limit().map_or(Ok(()), terminate_after)?;
    for (launcher, describe) in launchers {
        let mut command = Command::new(launcher);
        describe(&job, command.envs(job.common().cloned()))?;
        let error = command.exec();
        if error.kind() != ErrorKind::NotFound {
            return Err(error).context(format!("cannot run {launcher}"));
        }
    }
    bail!(
        "a job on other machines needs mpiexec.hydra, prterun, orterun or srun on the path; \
         install Debian's or conda-forge's mpich for the first"
    )
}

/// Starts a process that sends this one SIGTERM after `limit`. By then this process is the other launcher, which passes the signal on.
fn terminate_after(limit: Duration) -> Result<()> {
    let launcher = getpid();
    // SAFETY: this process has only one thread.
    if unsafe { fork() }.context("cannot start the timer of --timeout")?.is_child() {
        let _ = set_pdeathsig(Signal::SIGKILL);
        if getppid() == launcher {
            std::thread::sleep(limit);
            say(format_args!(
                "oshrun: the job has run for {} s, so --timeout ends it",
                limit.as_secs_f64()
            ));
            let _ = kill(launcher, Signal::SIGTERM);
        }
        std::process::exit(0);
    }
    Ok(())
}

impl RemoteJob<'_> {
    /// The leading variable assignments that all programs share. They are set in the launcher's
    /// environment.
    fn common(&self) -> impl Iterator<Item = &(OsString, OsString)> {
        let is_common = |&(at, pair): &(usize, _)| {
            self.programs.iter().all(|program| program.assignments.get(at) == Some(pair))
        };
        self.programs[0].assignments.iter().enumerate().take_while(is_common).map(|(_, pair)| pair)
    }

    /// The program's command line, prefixed with `env` if the program has assignments of its own.
    fn command_of(&self, program: &Program) -> Vec<OsString> {
        let own = &program.assignments[self.common().count()..];
        let mut words = Vec::from_iter((!own.is_empty()).then(|| "env".into()));
        words.extend(own.iter().map(|(name, value)| [&**name, value].join(OsStr::new("="))));
        words.extend(program.command.iter().cloned());
        words
    }

    /// Adds the programs, separated by colons. `add_options` adds one program's launcher options,
    /// given the host of each of its PEs.
    fn add_programs(
        &self,
        command: &mut Command,
        add_options: impl Fn(&mut Command, &Program, &[&str]),
    ) {
        let mut hosts = &self.hosts[..];
        for (index, program) in self.programs.iter().enumerate() {
            command.args((index > 0).then_some(":")).args(["-n", &program.pes.to_string()]);
            add_options(
                command,
                program,
                hosts.split_off(..program.pes as usize).unwrap_or_default(),
            );
            if let Some(directory) = &program.directory {
                command.arg("-wdir").arg(directory);
            }
            command.args(self.command_of(program));
        }
    }

    /// The value of `--bind-to`, if the user gave one.
    fn binding(&self) -> Option<String> {
        self.options.bind_to.map(|binding| binding.level.map_or("none".into(), |l| l.to_string()))
    }

    fn for_hydra(&self, command: &mut Command) -> Result<()> {
        let (options, mapping) = (self.options, self.options.map_by.unwrap_or_default());
        let blocks = self.hosts.chunk_by(|a, b| a == b);
        let list: Vec<_> = blocks.map(|block| format!("{}:{}", block[0], block.len())).collect();
        command.args(["-hosts", &list.join(",")]);
        // Hydra binds only when asked, and then gives a PE one core even where there are more.
        let is_mapped = mapping.level.is_some() || mapping.width.is_some();
        if let Some(mut binding) = self.binding().or(is_mapped.then(|| "core".into())) {
            match (mapping.width, mapping.level) {
                (Some(width), _) if ["core", "hwthread"].contains(&&*binding) => {
                    binding += &format!(":{width}");
                }
                (_, Some(level)) if binding != "none" => {
                    command.args(["-map-by", &level.to_string()]);
                }
                _ => {}
            }
            command.args(["-bind-to", &binding]);
        }
        command.envs(options.report_bindings.then_some(("HYDRA_TOPO_DEBUG", "1")));
        command.args((options.tag_output || options.prepend_rank).then_some("-prepend-rank"));
        self.add_programs(command, |_, _, _| {});
        Ok(())
    }

    fn for_open_mpi(&self, command: &mut Command) -> Result<()> {
        let (options, mapping) = (self.options, self.options.map_by.unwrap_or_default());
        command.args(self.binding().into_iter().flat_map(|binding| ["--bind-to".into(), binding]));
        if mapping.level.is_some() || mapping.width.is_some() {
            let level = mapping.level.map_or("slot".into(), |level| level.to_string());
            let width = mapping.width.map(|cores| format!(":PE={cores}")).unwrap_or_default();
            command.args(["--map-by", &(level + &width)]);
        }
        command.args(options.report_bindings.then_some("--report-bindings"));
        command.args((options.tag_output || options.prepend_rank).then_some("--tag-output"));
        // Open MPI forwards only the variables that are named with `-x`.
        let is_ours = |name: &OsString| {
            let prefixes = ["SHMEM_", "SMA_", "FARSIDE_", "UCX_"];
            prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        };
        // Open MPI keeps one slot count for each host, so the count must cover the PEs of all
        // programs.
        let mut slots = HashMap::<_, usize>::new();
        for &host in &self.hosts {
            *slots.entry(host).or_default() += 1;
        }
        self.add_programs(command, |command, program, hosts| {
            let mut own = hosts.to_vec();
            own.dedup();
            let list: Vec<_> = own.iter().map(|host| format!("{host}:{}", slots[host])).collect();
            command.args(["--host", &list.join(",")]);
            let ours = std::env::vars_os().map(|(name, _)| name).filter(is_ours);
            let assigned = self.common().map(|(name, _)| name.clone());
            for name in ours.chain(program.passed_on.iter().cloned()).chain(assigned) {
                command.arg("-x").arg(name);
            }
        });
        Ok(())
    }

    fn for_slurm(&self, command: &mut Command) -> Result<()> {
        let options = self.options;
        command.args(["--mpi=pmi2", "--kill-on-bad-exit", "--distribution=arbitrary"]);
        command.args(["-w", &self.hosts.join(","), "-n", &self.hosts.len().to_string()]);
        let binding = options.bind_to.map(|binding| match binding.level {
            None => "none",
            Some(Level::Hwthread) => "threads",
            Some(Level::Core | Level::L1cache | Level::L2cache) => "cores",
            Some(Level::L3cache | Level::Numa) => "ldoms",
            Some(Level::Socket) => "sockets",
        });
        let words =
            Vec::from_iter(options.report_bindings.then_some("verbose").into_iter().chain(binding));
        command.args((!words.is_empty()).then(|| format!("--cpu-bind={}", words.join(","))));
        let width = options.map_by.and_then(|mapping| mapping.width);
        command.args(width.map(|cores| format!("--cpus-per-task={cores}")));
        command.args((options.tag_output || options.prepend_rank).then_some("--label"));
        match self.programs {
            [program] => {
                if let Some(directory) = &program.directory {
                    command.arg("--chdir").arg(directory);
                }
                command.args(&program.command)
            }
            _ => command.args(["sh", "-c"]).arg(self.dispatcher()?),
        };
        Ok(())
    }

    /// A shell script that execs the right program for each PE. `srun --multi-prog` would need a
    /// file, which nobody could delete once `srun` has replaced this process.
    fn dispatcher(&self) -> Result<OsString> {
        let (mut script, mut end) = (Vec::new(), 0);
        for program in self.programs {
            end += program.pes;
            script.extend(format!("if [ $SLURM_PROCID -lt {end} ]; then ").bytes());
            if let Some(directory) = &program.directory {
                script.extend(shlex::bytes::try_join([b"cd", directory.as_os_str().as_bytes()])?);
                script.extend(b" || exit; ");
            }
            script.extend(b"exec ");
            let words = self.command_of(program);
            script.extend(shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?);
            script.extend(b"; fi; ");
        }
        Ok(OsString::from_vec(script))
    }
}
