// Package cleanup ends what Kubernetes leaves running of the chart's Job: the
// indexes that have no pod when the run finishes, and etcd.
package cleanup

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	interval = 3 * time.Second
	// A Job that is absent for so long has been deleted, and is not just about
	// to be created.
	absence = time.Minute
)

// A Cleaner follows one Indexed Job.
type Cleaner struct {
	API            API
	Namespace, Job string
	// Etcd names the StatefulSet to delete, if there is one.
	Etcd string
	// Finished reports whether etcd records the run as finished.
	Finished func(context.Context) (bool, error)
	Logger   *slog.Logger
}

type condition struct{ Type, Status string }

type job struct {
	Metadata struct{ UID, ResourceVersion string }
	Status   struct {
		Succeeded        int
		CompletedIndexes string
		Conditions       []condition
	}
}

// Run returns once the Job has ended and etcd is deleted, or ctx ends. It
// outlasts errors, since the API server and etcd may be away for a while.
func (c Cleaner) Run(ctx context.Context) error {
	lastSeen := time.Now()
	for {
		ended, err := c.advance(ctx)
		if errors.Is(err, errNotFound) {
			ended, err = time.Since(lastSeen) > absence, nil
		} else {
			lastSeen = time.Now()
		}
		if ended {
			if err = c.deleteEtcd(ctx); err == nil {
				return nil
			}
		}
		if err != nil {
			c.Logger.Warn("trying again", "error", err)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(interval):
		}
	}
}

// advance reports whether the Job has ended. If the run has finished and no
// pod runs any more, it scales away the indexes that have not succeeded, which
// completes the Job. A success policy would instead stop pods that are still
// writing their results.
func (c Cleaner) advance(ctx context.Context) (ended bool, err error) {
	path := "/apis/batch/v1/namespaces/" + c.Namespace + "/jobs/" + c.Job
	j, err := call[job](ctx, c.API, http.MethodGet, path, "")
	if err != nil {
		return false, err
	}
	ended = slices.Contains(j.Status.Conditions, condition{"Complete", "True"}) || slices.Contains(j.Status.Conditions, condition{"Failed", "True"})
	if ended || j.Status.Succeeded == 0 {
		return ended, nil
	}
	query := url.Values{"labelSelector": {"batch.kubernetes.io/controller-uid=" + j.Metadata.UID}, "fieldSelector": {"status.phase!=Failed"}}
	pods, err := call[struct{ Items []pod }](ctx, c.API, http.MethodGet, "/api/v1/namespaces/"+c.Namespace+"/pods?"+query.Encode(), "")
	// A Job that has not yet counted every success may complete by itself.
	if err != nil || count(pods.Items, "Running") > 0 || count(pods.Items, "Succeeded") > j.Status.Succeeded {
		return false, err
	}
	if finished, err := c.Finished(ctx); !finished {
		return false, err
	}
	size := leadingIndexes(j.Status.CompletedIndexes)
	c.Logger.Info("the run has finished; no longer waiting for the indexes that have no running pod", "succeeded", j.Status.CompletedIndexes)
	_, err = call[struct{}](ctx, c.API, http.MethodPatch, path,
		fmt.Sprintf(`{"metadata":{"resourceVersion":%q},"spec":{"completions":%d,"parallelism":%[2]d}}`, j.Metadata.ResourceVersion, size))
	return false, err
}

type pod struct{ Status struct{ Phase string } }

func count(pods []pod, phase string) (n int) {
	for _, p := range pods {
		if p.Status.Phase == phase {
			n++
		}
	}
	return n
}

// leadingIndexes returns the first index that a list such as "0,1,3-5" lacks.
func leadingIndexes(list string) (next int) {
	for interval := range strings.SplitSeq(list, ",") {
		bounds := strings.Split(interval, "-")
		last, err := strconv.Atoi(bounds[len(bounds)-1])
		if err != nil || bounds[0] != strconv.Itoa(next) {
			break
		}
		next = last + 1
	}
	return next
}

func (c Cleaner) deleteEtcd(ctx context.Context) error {
	if c.Etcd == "" {
		return nil
	}
	c.Logger.Info("the Job has ended; deleting etcd", "statefulset", c.Etcd)
	_, err := call[struct{}](ctx, c.API, http.MethodDelete, "/apis/apps/v1/namespaces/"+c.Namespace+"/statefulsets/"+c.Etcd, "")
	if errors.Is(err, errNotFound) {
		return nil
	}
	return err
}
