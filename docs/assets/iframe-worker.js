// Browsers refuse web workers on file:// pages, and the site's search runs in one. This runs it in
// a hidden frame instead. Zensical looks for this file's name, and otherwise loads a shim from a CDN.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = Object.assign(document.createElement("iframe"), { hidden: true });
      document.body.append(this.frame);
      this.scope = this.frame.contentWindow;
      this.scope.postMessage = (data) => this.onmessage?.({ data });
      this.loaded = new Promise((onload) => {
        const onerror = (event) => this.onerror?.(event);
        const script = this.scope.document.createElement("script");
        this.scope.document.head.append(Object.assign(script, { src: url, onload, onerror }));
      });
    }

    postMessage(message) {
      const data = structuredClone(message);
      this.loaded.then(() => this.scope.onmessage({ data }));
    }

    terminate() {
      this.frame.remove();
    }
  };
}
