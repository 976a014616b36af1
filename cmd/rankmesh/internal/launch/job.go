// Package launch runs a job's ranks as local processes, around a private etcd.
//
// Each rank is a process group, because the program that joins is often a
// child of the one that was started (`go run`, a shell script).
package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rankmesh/rankmesh/internal/etcdembed"
	"github.com/rankmesh/rankmesh/internal/settings"
)

// A Job is what to run, and what to do when ranks fail.
type Job struct {
	Command []string
	// Size ranks start; the job succeeds if at least Min of them exit with 0.
	Size, Min int
	// Restart replaces a failed rank, until it has failed soon after
	// MaxRestarts starts in a row.
	Restart     bool
	MaxRestarts int
	// Rank i listens on Port+i, or on a free port if Port is 0.
	Port int
	// Grace is the time between asking ranks to stop and killing them.
	Grace             time.Duration
	NoPrefix, Verbose bool
	// Cleaner is a command that calls Clean.
	Cleaner []string
	// Stdin, if not nil, goes to rank 0.
	Stdin          *os.File
	Stdout, Stderr io.Writer
}

// An Error says why a job did not succeed.
type Error struct {
	Reason string
	Status int
}

func (e *Error) Error() string { return e.Reason }

// ExitStatus is the status that the launcher should exit with.
func (e *Error) ExitStatus() int { return e.Status }

// Run runs the job and returns once all its processes have ended.
func Run(ctx context.Context, job Job) error {
	if _, err := exec.LookPath(job.Command[0]); err != nil {
		return &Error{Status: 127, Reason: fmt.Sprintf(
			"cannot run %q: %v; give a program on PATH, or a path such as ./train", job.Command[0], errors.Unwrap(err))}
	}
	signals, release := catchSignals()
	defer release()
	cleaner, err := startCleaner(job.Cleaner)
	if err != nil {
		return err
	}
	defer cleaner.close()
	etcd, err := etcdembed.Start(ctx, etcdembed.Options{Dir: cleaner.dir})
	if err != nil {
		return fmt.Errorf("starting etcd: %w", err)
	}
	defer etcd.Close()

	s := newSupervisor(job, cleaner, etcd.Endpoint())
	return s.run(ctx, signals)
}

func jobName() string { return cmp.Or(settings.Trim(os.Getenv("RANKMESH_JOB")), "local") }

// rankName sorts in the order of i, so that the first epoch's ranks match the prefixes.
func rankName(i int) string { return "rank-" + strconv.Itoa(i) }

// environment returns rank i's variables.
func (j *Job) environment(i int, etcd string) []string {
	// These would send a rank somewhere else than to this job's etcd.
	env := slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "RANKMESH_ETCD_") || strings.HasPrefix(v, "RANKMESH_TARGET=") ||
			strings.HasPrefix(v, "RANKMESH_PREFIX=")
	})
	port := 0
	if j.Port != 0 {
		port = j.Port + i
	}
	env = append(env,
		"RANKMESH_JOB="+jobName(),
		"RANKMESH_ETCD="+etcd,
		"RANKMESH_SIZE="+strconv.Itoa(j.Size),
		"RANKMESH_MIN_SIZE="+strconv.Itoa(j.Min),
		"RANKMESH_NAME="+rankName(i),
		"RANKMESH_LISTEN="+net.JoinHostPort("127.0.0.1", strconv.Itoa(port)),
		"RANKMESH_ADVERTISE=127.0.0.1",
	)
	if j.Restart {
		// A replacement that comes too late then learns that the job has finished.
		// Any value will do, as this etcd holds no other deployment.
		env = append(env, "RANKMESH_DEPLOYMENT=run")
	}
	if os.Getenv("GOMAXPROCS") == "" {
		env = append(env, "GOMAXPROCS="+strconv.Itoa(max(1, runtime.GOMAXPROCS(0)/j.Size)))
	}
	return env
}
