//! Relays terminal input to PE 0, which cannot read the terminal itself because it is not in the
//! foreground process group.

use std::process::ChildStdin;
use std::time::Duration;

pub fn relay(mut pe: ChildStdin) {
    std::thread::spawn(move || {
        // Reading fails with EIO while `oshrun` is in the background, and works again after `fg`.
        while std::io::copy(&mut std::io::stdin(), &mut pe)
            .is_err_and(|e| e.raw_os_error() == Some(libc::EIO))
        {
            std::thread::sleep(Duration::from_millis(200));
        }
    });
}
