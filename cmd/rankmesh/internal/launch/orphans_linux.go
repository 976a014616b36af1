package launch

import "golang.org/x/sys/unix"

// adoptOrphans makes this process the parent of whatever the ranks leave behind.
// A container's first process may never reap them, and a group with a zombie in
// it looks alive. If this fails, such a group only takes its grace period to end.
func adoptOrphans() { _ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }
