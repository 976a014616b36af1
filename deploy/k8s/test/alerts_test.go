//go:build system

package test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// TestAlerts has Prometheus evaluate the chart's rules on the series in testdata/alerts.yaml.
func TestAlerts(t *testing.T) {
	t.Parallel()
	rule := render(t, "demo", "{replicas: 2, alerts: {enabled: true, labels: {release: prometheus}}}")["PrometheusRule/demo-rankmesh"]
	equal(t, "label", rule.Metadata.Labels["release"], "prometheus")
	rules, err := json.Marshal(map[string]json.RawMessage{"groups": rule.Spec.Groups})
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	for name, text := range map[string]string{"rules.json": string(rules), "alerts.yaml": read(t, "testdata/alerts.yaml")} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if out, err := exec.Command("promtool", "test", "rules", filepath.Join(dir, "alerts.yaml")).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}
