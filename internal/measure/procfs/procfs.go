// Package procfs reads what Linux knows of a process, for the benchmarks.
package procfs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// Memory returns a size from /proc/PID/status, such as "VmRSS", in bytes.
func Memory(pid int, field string) (int, error) {
	return size(fmt.Sprintf("/proc/%d/status", pid), field)
}

// CPU returns the time that the process's living threads have run for. Unlike
// the tick counts in /proc/PID/stat, it is exact for a nearly idle process.
func CPU(pid int) (time.Duration, error) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	if len(threads) == 0 {
		return 0, fmt.Errorf("process %d has no scheduler statistics", pid)
	}
	var total time.Duration
	for _, thread := range threads {
		text, err := os.ReadFile(thread)
		if err != nil {
			continue // the thread has ended
		}
		var nanoseconds int64
		if _, err := fmt.Sscan(string(text), &nanoseconds); err != nil {
			return 0, fmt.Errorf("%s: %w", thread, err)
		}
		total += time.Duration(nanoseconds)
	}
	return total, nil
}

// Descriptors returns the number of files and sockets that the process has open.
func Descriptors(pid int) (int, error) {
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	return len(open), err
}

// TotalMemory returns the size of the machine's memory, in bytes.
func TotalMemory() (int, error) { return size("/proc/meminfo", "MemTotal") }

func size(file, field string) (int, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(text), field+":")
	var kib int
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		return 0, fmt.Errorf("%s has no %s", file, field)
	}
	return kib << 10, nil
}
