// Package leaks fails a test binary that ends with goroutines, descriptors or
// shared memory that its tests made.
package leaks

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// Main runs the tests, and exits.
func Main(m *testing.M) {
	if r, w, err := os.Pipe(); err == nil { // Go's own poller opens on first use, for good
		_, _ = r.Close(), w.Close()
	}
	before := Held()
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		if left := Await(before); code == 0 && len(left) > 0 {
			fmt.Fprintln(os.Stderr, "left open:", left)
			code = 1
		}
		os.Exit(code)
	}))
}

// Held lists this process's sockets, epoll sets and shared memory. It is empty
// on a system without /proc.
func Held() []string {
	var held []string
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range descriptors {
		if name, _ := os.Readlink(path); strings.HasPrefix(name, "socket:") || strings.Contains(name, "eventpoll") || strings.Contains(name, "memfd:") {
			held = append(held, filepath.Base(path)+" "+name)
		}
	}
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "memfd:") {
			held = append(held, strings.Join(strings.Fields(line), " "))
		}
	}
	return held
}

// Await gives what has been opened since before some seconds to close, and returns the rest.
func Await(before []string) []string {
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(2 * time.Millisecond) {
		left := slices.DeleteFunc(Held(), func(s string) bool { return slices.Contains(before, s) })
		if len(left) == 0 || time.Now().After(deadline) {
			return left
		}
	}
}
