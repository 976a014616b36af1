package bench

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// bind keeps this process's threads on the share of its cores that falls to the
// index-th of the ranks that have the same ones. It is only an aid, so a
// failure leaves things as they are.
func bind(index, share int) {
	var allowed, own unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	var cores []int
	for core := 0; len(cores) < allowed.Count(); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	for i := range share {
		own.Set(cores[(index*share+i)%len(cores)])
	}
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		if id, err := strconv.Atoi(thread.Name()); err == nil {
			_ = unix.SchedSetaffinity(id, &own)
		}
	}
}
