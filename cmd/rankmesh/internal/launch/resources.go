package launch

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// launcherProcs is plenty for etcd and the output, and bounds our threads.
const launcherProcs = 4

// ownThreads counts the launcher's threads: one waits for each rank, and the
// runtime needs a few beyond those that run goroutines.
func ownThreads(ranks int) int { return ranks + launcherProcs + 6 }

// checkLimits refuses a job that cannot fit the limits of this process.
func checkLimits(ranks int) error {
	// etcd keeps 150 descriptors back from its clients. A rank costs us a
	// connection, two pipes and a handle on its process.
	if err := checkLimit(unix.RLIMIT_NOFILE, max(152+uint64(ranks), 32+4*uint64(ranks)), "open files", "-n"); err != nil {
		return err
	}
	if os.Geteuid() == 0 { // to which this limit does not apply
		return nil
	}
	return checkLimit(unix.RLIMIT_NPROC, uint64(ownThreads(ranks)+ranks+6), "processes and threads", "-u")
}

func checkLimit(resource int, need uint64, what, flag string) error {
	var limit unix.Rlimit
	if unix.Getrlimit(resource, &limit) != nil || limit.Cur >= need {
		return nil
	}
	return fmt.Errorf("this job needs at least %d %s, and the limit is %d; raise `ulimit %s`, or start fewer copies", need, what, limit.Cur, flag)
}

// reserveThreads has the runtime start n threads, which it then keeps for reuse.
// It crashes if it cannot start one later, when the ranks may have taken them all.
func reserveThreads(n int) {
	var locked, unlocked sync.WaitGroup
	locked.Add(n)
	for range n {
		unlocked.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	unlocked.Wait()
}

var shortages = map[syscall.Errno]string{
	syscall.EMFILE:     "out of file descriptors: raise `ulimit -n`",
	syscall.ENFILE:     "the system is out of file descriptors: raise fs.file-max",
	syscall.EAGAIN:     "out of processes: raise `ulimit -u` or the container's limit on process ids",
	syscall.ENOMEM:     "out of memory, or of the address space that `ulimit -v` allows",
	syscall.ENOSPC:     "out of disk space: etcd needs 70 MB in TMPDIR",
	syscall.EDQUOT:     "over the disk quota: etcd needs 70 MB in TMPDIR",
	syscall.EFBIG:      "etcd's files take 64 MB: raise `ulimit -f`",
	syscall.EADDRINUSE: "out of ports: widen net.ipv4.ip_local_port_range",
}

// explain adds to an error which resource ran out, if one did.
func explain(err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok && shortages[errno] != "" {
		return fmt.Errorf("%w (%s)", err, shortages[errno])
	}
	return err
}

// oomKills counts the processes that Linux has killed for lack of memory, in any
// container. It is 0 elsewhere.
func oomKills() int {
	stats, _ := os.ReadFile("/proc/vmstat")
	_, rest, _ := strings.Cut(string(stats), "\noom_kill ")
	count, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.Atoi(count)
	return n
}
