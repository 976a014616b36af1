package cleanup

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// A stillCluster never changes, and records the first change that is asked of
// it. The cluster test has the real one.
type stillCluster struct {
	jobStatus, phases string
	change            string
}

func (s *stillCluster) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	switch {
	case r.Method != http.MethodGet:
		if body, _ := io.ReadAll(r.Body); s.change == "" {
			s.change = r.Method + " " + r.URL.Path + " " + string(body)
		}
		fmt.Fprint(w, "{}")
	case strings.HasSuffix(r.URL.Path, "/pods"):
		var items []string
		for phase := range strings.FieldsSeq(s.phases) {
			items = append(items, fmt.Sprintf(`{"status":{"phase":%q}}`, phase))
		}
		fmt.Fprintf(w, `{"items":[%s]}`, strings.Join(items, ","))
	case s.jobStatus == "absent":
		w.WriteHeader(http.StatusNotFound)
	case s.jobStatus == "unavailable":
		w.WriteHeader(http.StatusServiceUnavailable)
	default:
		fmt.Fprintf(w, `{"status":{%s}}`, s.jobStatus)
	}
	return w.Result(), nil
}

func TestCleaner(t *testing.T) {
	const deleted, two = "DELETE /apis/apps/v1/namespaces/ml/statefulsets/store", `"succeeded":2,"completedIndexes":"0,2"`
	for name, c := range map[string]struct {
		jobStatus, phases string
		finished          bool
		within            time.Duration
		want              string
	}{
		"complete":              {`"conditions":[{"type":"Complete","status":"True"}]`, "", true, time.Second, deleted},
		"failed":                {`"conditions":[{"type":"Failed","status":"True"}]`, "", false, time.Second, deleted},
		"suspended":             {`"conditions":[{"type":"Suspended","status":"True"}]`, "", false, time.Hour, ""},
		"not yet created":       {"absent", "", false, 50 * time.Second, ""},
		"deleted":               {"absent", "", false, 2 * time.Minute, deleted},
		"no answer":             {"unavailable", "", true, time.Hour, ""},
		"an index has no room":  {two, "Succeeded Pending Succeeded", true, time.Second, `"completions":1,"parallelism":1`},
		"a pod is still busy":   {two, "Succeeded Running Succeeded", true, time.Hour, ""},
		"the count lags":        {two, "Succeeded Succeeded Succeeded", true, time.Hour, ""},
		"the run is unfinished": {two, "Succeeded Pending Succeeded", false, time.Hour, ""},
	} {
		synctest.Test(t, func(t *testing.T) {
			cluster := &stillCluster{jobStatus: c.jobStatus, phases: c.phases}
			ctx, cancel := context.WithTimeout(t.Context(), c.within)
			defer cancel()
			err := Cleaner{
				API:       API{"http://api.invalid", os.DevNull, &http.Client{Transport: cluster}},
				Namespace: "ml", Job: "train", Etcd: "store", Logger: slog.New(slog.DiscardHandler),
				Finished: func(context.Context) (bool, error) { return c.finished, nil },
			}.Run(ctx)
			if !strings.Contains(cluster.change, c.want) || (cluster.change == "") != (c.want == "") || (err == nil) != (c.want == deleted) {
				t.Errorf("%s: asked for %q and returned %v, want %q", name, cluster.change, err, c.want)
			}
		})
	}
}

func TestLeadingIndexes(t *testing.T) {
	for list, want := range map[string]int{"": 0, "1-3": 0, "0": 1, "0,1,3-5": 2, "0-10,12": 11} {
		if got := leadingIndexes(list); got != want {
			t.Errorf("%q: got %d, want %d", list, got, want)
		}
	}
}
