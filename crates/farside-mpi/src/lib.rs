//! MPI's window routines on Farside. The program's own MPI library, called the *host*, still
//! implements the rest of MPI.
//!
//! Each window is an engine window paired with an empty window of the host, its *stand-in*. The
//! stand-in supplies the `MPI_Win` handle, and stores the name, the user's attributes and the error
//! handler. A call on any other window is forwarded to the host. The modules below are listed from
//! the lowest layer up.
//!
//! Every exported routine is unsafe in the way that C is: it trusts its pointers to be what the MPI
//! standard requires.

mod abi;

mod loader;

mod host;

mod profiler;

mod failure;

mod handle_table;

mod element;

mod datatype;

mod comm;

mod handshake;

mod bootstrap;

mod instance;

mod stand_in;

mod hints;

mod win;

mod export;

mod setup;

mod create;

mod object;

mod fortran;

mod request;

mod transfer;

mod epochs;

mod extensions;
